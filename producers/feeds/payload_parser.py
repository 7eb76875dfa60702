"""Parses a sensor's message, a nested JSON object or a bare number, into a sample."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Final

import orjson
import structlog
from pydantic import TypeAdapter, ValidationError

from smogcast.domain.errors import SmogcastError
from smogcast.domain.events import MAX_MESSAGE_BYTES, StationId
from smogcast.domain.rejections import MalformedMessageError
from smogcast.domain.timestamps import HOUR, format_timestamp
from smogcast.domain.units import compute_dew_point, get_conversion
from smogcast.domain.validation import is_in_range
from smogcast.domain.variables import Conversion
from smogcast.producers.feeds.base import MINUTE, Clock, ExpiringMap, Values, parse_finite_float
from smogcast.producers.feeds.payload_fields import (
    Field,
    find_channels,
    iterate_leaves,
    select_fields,
)
from smogcast.producers.feeds.sample_buffer import Sample
from smogcast.producers.plausibility import combine_channels, find_unit_mismatch
from smogcast.runtime.settings.feeds import Sampling

log = structlog.get_logger()

TIME_KEYS: Final = ("time", "timestamp", "ts", "datetime")
UNIT_KEYS: Final = {"temperature": "TempUnit", "dew_point": "TempUnit", "pressure": "PressureUnit"}
"""The keys under which Tasmota firmware states its units."""
MIN_TIMESTAMP: Final = 946_684_800
"""The year 2000. An earlier time is an uptime, or comes from a clock that was never set."""
_ID_ADAPTER: Final = TypeAdapter(StationId)


class MissingTimestampError(MalformedMessageError):
    """The message has no timestamp, and its arrival time cannot replace one."""


class ImplausibleValueError(MalformedMessageError):
    """One value is invalid. The message's other values remain usable."""


class PayloadParser:
    def __init__(self, config: Sampling, clock: Clock | None = None) -> None:
        for quantity, unit in config.units.items():
            get_conversion(quantity, unit)  # Reject an unknown unit at startup.
        self._config, self._units = config, dict[str, str](config.units.items())
        self._temperatures = ExpiringMap[str, tuple[int, float]](clock or Clock())
        self._warned_at = ExpiringMap[tuple[str, str], float](clock or Clock())

    def parse_payload(
        self, payload: bytes, now: float, *, is_live: bool, key: str = "", station: str = ""
    ) -> Sample:
        """Return the sample, or raise MalformedMessageError.

        `key` names a bare number, and `station` is the default id. A message without a timestamp
        is dated `now` if it `is_live`.
        """
        if len(payload) > MAX_MESSAGE_BYTES:
            raise MalformedMessageError(f"the message exceeds {MAX_MESSAGE_BYTES:,} bytes")
        try:
            document = orjson.loads(payload)
        except orjson.JSONDecodeError:
            raise MalformedMessageError("the message is neither JSON nor a number") from None
        message = document if isinstance(document, dict) else {key: document}
        if not (fields := select_fields(message, self._config.fields)):
            keys = ", ".join(repr(path[:50]) for path, _, _ in list(iterate_leaves(message))[:8])
            raise MalformedMessageError(f"no known key has a number (found {keys}); set `fields`")
        message_id = message.get("station")
        message_id = str(message_id) if isinstance(message_id, int) else message_id
        try:
            station = _ID_ADAPTER.validate_python(self._config.station or message_id or station)
        except ValidationError:
            raise MalformedMessageError("found no valid station id; set `station`") from None
        if (time := _extract_timestamp(message)) is None and not is_live:
            raise MissingTimestampError("the message has no time with a UTC offset, and may be old")
        time = int(now) if time is None else time
        if time > now + 10 * MINUTE:
            raise MalformedMessageError(
                f"the message's time is {(time - now) / MINUTE:.0f} minutes after this host's "
                f"({format_timestamp(int(now))}); check both the sensor's clock and the host's"
            )
        values, errors = Values(), dict[str, ImplausibleValueError]()
        for name, field in fields.items():
            try:
                values[name] = self._convert_field(name, field, message)
            except ImplausibleValueError as error:
                errors[name] = error
        for name, reason in errors.items():
            if not values:
                raise reason
            if now >= self._warned_at.get((station, name), 0) + HOUR:
                self._warned_at[station, name] = now
                log.warning("skipped value", station=station, reason=str(reason))
        return Sample(station, time, self._derive_dew_point(station, time, values))

    def _convert_field(self, name: str, field: Field, message: Mapping[str, Any]) -> float:
        stated_unit = self._units.get(name) or field.unit or message.get(UNIT_KEYS.get(name, ""))
        unit = str(stated_unit) if stated_unit else None
        try:
            factor, offset = get_conversion(name, unit) if unit else Conversion()
        except SmogcastError as error:
            raise MalformedMessageError(f"{error}; set `units`") from None
        value = field.value * factor + offset
        if name in ("pm25", "pm10") and (channels := find_channels(message, field)):
            first, second, is_combined = channels
            mean, is_disagreeing = combine_channels(first * factor, second * factor)
            if is_disagreeing:
                raise ImplausibleValueError(
                    f"the {name} channels disagree: {first:g} and {second:g}"
                )
            value = value if is_combined else float(mean)
        # Averaging would drop such a value silently. `UnitCheck` judges those within the range.
        is_out_of_range = name != "humidity" and not is_in_range(name, value)
        if is_out_of_range and (mismatch := find_unit_mismatch(name, [field.value], unit)):
            raise ImplausibleValueError(
                f"{name}={field.value:g} is out of range in {mismatch.unit}, but plausible in "
                f"{' or '.join(mismatch.alternatives)}; set `units`"
            )
        return value

    def _derive_dew_point(self, station: str, time: int, values: Values) -> Values:
        # Temperature and humidity may arrive in separate messages.
        if "temperature" in values:
            self._temperatures[station] = time, values["temperature"]
        humidity, latest = values.pop("humidity", None), self._temperatures.get(station)
        if humidity is None or not latest or abs(time - latest[0]) > 15 * MINUTE:
            return values
        dew_point = parse_finite_float(compute_dew_point(latest[1], humidity))
        return values if dew_point is None else {"dew_point": dew_point} | values


def _extract_timestamp(message: Mapping[str, Any]) -> int | None:
    for value in (value for key, value in message.items() if key.lower() in TIME_KEYS):
        if (seconds := parse_finite_float(value)) is None:
            try:
                parsed = datetime.fromisoformat(str(value))
            except ValueError:
                continue
            seconds = parsed.timestamp() if parsed.tzinfo else 0
        seconds /= 1000 if seconds > 100 * MIN_TIMESTAMP else 1
        if seconds >= MIN_TIMESTAMP:
            return int(seconds)
    return None
