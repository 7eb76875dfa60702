"""Decodes the forecasts topic with msgspec, in under half of pydantic's time.

The structs are derived from `Forecast`, so they have its attributes but none of its methods.
"""

import operator
from collections.abc import Collection
from datetime import datetime
from functools import reduce
from types import UnionType
from typing import Annotated, Any, Final, cast, get_args, get_origin

import msgspec
from pydantic import AwareDatetime, BaseModel

from smogcast.domain.events import Forecast, validate_year
from smogcast.domain.quality_control import is_valid_station_id
from smogcast.domain.sensor_health import HEALTHY, Health

_HEALTHY_FIELDS: Final = HEALTHY.model_dump(exclude_none=True)


def _convert_annotation(annotation: Any, paths: Collection[str]) -> Any:
    if annotation is AwareDatetime:
        return Annotated[datetime, msgspec.Meta(tz=True)]
    if get_origin(annotation) is UnionType:
        members = (_convert_annotation(member, paths) for member in get_args(annotation))
        return reduce(operator.or_, members)
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    # Consumers call the methods of `Health`, so `dec_hook` creates the model itself.
    if is_model and annotation is not Health:
        return _define_struct(annotation, paths)
    return annotation


def _define_struct(model: type[BaseModel], paths: Collection[str]) -> Any:
    fields = []
    for name, field in model.model_fields.items():
        subpaths = [path.partition(".")[2] for path in paths if path.startswith(f"{name}.")]
        if not paths or name in paths or subpaths:
            default = msgspec.NODEFAULT if field.is_required() else field.default
            fields.append((name, _convert_annotation(field.annotation, subpaths), default))
    forbids_extra = model.model_config.get("extra") == "forbid" and not paths
    return msgspec.defstruct(
        model.__name__, fields, kw_only=True, forbid_unknown_fields=forbids_extra, gc=False
    )


def _decode_health(_: type, fields: object) -> Health:
    return HEALTHY if fields == _HEALTHY_FIELDS else Health.model_validate(fields)


class ForecastDecoder:
    """Decodes and validates all fields or, if given, only `paths` such as `daily.dates`."""

    def __init__(self, *paths: str) -> None:
        self._decoder = msgspec.json.Decoder(
            _define_struct(Forecast, paths and ("station", "origin", *paths)),
            dec_hook=_decode_health,
        )

    def decode_message(self, payload: bytes) -> Forecast:
        """Raises ValueError if `payload` is not a valid forecast."""
        try:
            forecast = cast(Forecast, self._decoder.decode(payload))
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
        if not is_valid_station_id(forecast.station):
            raise ValueError(f"station={forecast.station[:80]!r} is not a valid station id")
        validate_year(forecast.origin)
        return forecast


FORECAST_DECODER: Final = ForecastDecoder()
