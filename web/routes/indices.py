"""The air-quality indices that rate stations and areas."""

from itertools import zip_longest

from fastapi import APIRouter
from pydantic import Field

from smogcast.domain.air_quality_index import AirQualityIndex, Averaging
from smogcast.domain.averaging import Statistic
from smogcast.domain.variables import Pollutant
from smogcast.web.dependencies import ContextDep
from smogcast.web.responses import ResponseModel

router = APIRouter(tags=["service"])


class IndexBand(ResponseModel, schema_name="Band"):
    name: str
    upper: float | None = Field(description="The inclusive upper bound of PM2.5 in µg/m³.")
    max_value: int | None = Field(description="The highest index value, if there is one.")
    colour: str
    advice: str


class DailyTable(ResponseModel, schema_name="DailyTable"):
    averaging: Statistic
    upper: list[float] = Field(description="Each band's upper bound in µg/m³, while it has one.")


class IndexDefinition(ResponseModel, schema_name="Scale"):
    name: str
    title: str
    averaging: Averaging = Field(description="`daily` if a day's PM2.5 is rated by its mean.")
    nowcast: bool
    has_values: bool = Field(description="False if the index has only bands.")
    bands: list[IndexBand]
    pollutants: list[Pollutant]
    tables: dict[Pollutant, DailyTable] = Field(description="For each daily sub-index.")
    alert_from: str
    default: bool


def _describe_index(index: AirQualityIndex, default_name: str) -> IndexDefinition:
    tables = {
        name: DailyTable(averaging=index.get_statistic(name), upper=index.get_upper_bounds(name))
        for name in index.sub_index_pollutants
    }
    bands = zip_longest(index.bands, tables["pm25"].upper if "pm25" in tables else [])
    return IndexDefinition(
        name=index.name,
        title=index.title,
        averaging=index.averaging,
        nowcast=any(table.now == "nowcast" for table in index.tables),
        has_values=bool(index.values),
        bands=[IndexBand(**dict(band or ()), upper=upper) for band, upper in bands],
        pollutants=list(index.pollutants),
        tables=tables,
        alert_from=index.default_alert_category,
        default=index.name == default_name,
    )


@router.get("/indices", name="indices")
def list_indices(context: ContextDep) -> list[IndexDefinition]:
    """List the air-quality indices, with their bands and health advice."""
    indices = context.settings.available_indices.values()
    return [_describe_index(index, context.settings.index) for index in indices]
