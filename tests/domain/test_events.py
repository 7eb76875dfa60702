"""Message parsing, and consistency of the events with the registry and the published schemas."""

import json
from pathlib import Path
from typing import get_args

import pytest

from smogcast.domain import events
from smogcast.domain.events import Reading, WeatherForecast, parse_message
from smogcast.domain.rejections import MalformedMessageError, UnalignedTimeError
from smogcast.domain.units import parse_unit
from smogcast.domain.variables import (
    POLLUTANTS,
    V1_VARIABLES,
    VARIABLE_SPECS,
    VARIABLES,
    WEATHER_VARIABLES,
    Variable,
)

SCHEMA_DIRECTORY = Path(__file__).parents[2] / "docs/schemas"
TIME = "2020-03-01T08:00:00Z"
WEATHER = {"type": "weather", "station": "a", "issued_at": TIME, "time": [TIME]}


@pytest.mark.parametrize("event", ["Reading", "WeatherForecast", "Forecast", "Rejection"])
def test_published_schema_matches_model(event):
    published = json.loads((SCHEMA_DIRECTORY / f"{event}.json").read_text())
    assert published == getattr(events, event).model_json_schema()


def test_registry_matches_literals_and_event_fields():
    assert get_args(Variable) == VARIABLES
    assert set(VARIABLES) <= Reading.model_fields.keys()
    assert set(WEATHER_VARIABLES) <= WeatherForecast.model_fields.keys()


def test_registry_pollutants_match_stored_origins():
    """Stored headers have one origin for each pollutant, by position."""
    assert V1_VARIABLES[:6] == POLLUTANTS


def test_registry_units_parse_to_themselves():
    units = [unit for spec in VARIABLE_SPECS.values() for unit in spec.units]
    assert [*map(parse_unit, units)] == units


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("message", "expected_type"),
    [
        (WEATHER, WeatherForecast),
        ({"station": "weather", "time": TIME}, Reading),
        ({"station": '"type": "weather"', "time": TIME}, Reading),
    ],
)
def test_parse_message_selects_model_by_type_field(message, expected_type, indent):
    assert type(parse_message(json.dumps(message, indent=indent).encode())) is expected_type


@pytest.mark.parametrize(
    ("message", "expected_type", "expected_reason"),
    [
        ({"station": "a", "time": "2020-03-01T08:10:00Z"}, UnalignedTimeError, "time: must be"),
        ({"station": "a", "time": TIME, "pm2.5": 1}, MalformedMessageError, "pm2.5: unknown name"),
        (WEATHER | {"time": [TIME, "2020-03-01T08:10:00Z"]}, UnalignedTimeError, "time.1: must be"),
        (WEATHER | {"time": ["1960-03-01T08:00:00Z"]}, MalformedMessageError, "time.0: year=1960"),
        (WEATHER | {"rain": []}, MalformedMessageError, "rain has 0 values for 1 times"),
    ],
)
def test_parse_message_with_invalid_field_raises_typed_error(
    message, expected_type, expected_reason
):
    with pytest.raises(MalformedMessageError, match=f"^{expected_reason}") as raised:
        parse_message(json.dumps(message).encode())
    assert raised.type is expected_type
