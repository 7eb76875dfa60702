"""The selection of a bulletin's days from the latest forecasts in files."""

from datetime import date

from helpers.areas import AREA, create_area_forecast
from smogcast.application.offline_bulletins import _create_latest_bulletin
from smogcast.domain.events import Forecast
from smogcast.runtime.settings import Settings


def test_origin_half_an_hour_before_midnight_gives_bulletin_of_next_day():
    message = create_area_forecast("a", 18, timezone="Asia/Kolkata")  # 23:30 local time.
    forecast = Forecast.model_validate_json(message.value)
    assert _create_latest_bulletin(AREA, [forecast], Settings()).date == date(2020, 3, 2)
