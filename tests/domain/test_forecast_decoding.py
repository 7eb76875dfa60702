"""`ForecastDecoder` against the pydantic model that it is derived from."""

import json
from pathlib import Path

import msgspec
import pytest

from helpers.web import create_current_forecast
from smogcast.domain.events import Forecast
from smogcast.domain.forecast_decoding import ForecastDecoder

RELEASED_PAYLOAD, *_ = (
    (Path(__file__).parents[1] / "formats/1/forecasts.jsonl").read_bytes().splitlines()
)
PAYLOAD = create_current_forecast("a", 20).value


def replace_field(path, value):
    parent = fields = json.loads(PAYLOAD)
    *parent_names, name = path.split(".")
    for parent_name in parent_names:
        parent = parent[parent_name]
    parent[name] = value
    return json.dumps(fields).encode()


@pytest.mark.parametrize(
    "payload",
    [PAYLOAD, RELEASED_PAYLOAD, replace_field("inputs.health", {"state": "faulty"})],
    ids=["current", "released", "faulty"],
)
def test_decode_message_matches_pydantic(payload):
    fields = msgspec.to_builtins(ForecastDecoder().decode_message(payload), enc_hook=dict)
    assert Forecast.model_validate_json(json.dumps(fields)) == Forecast.model_validate_json(payload)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("version", 2),
        ("unknown", 1),
        ("station", ""),
        ("station", "a\n"),
        ("pollutant", "radon"),
        ("origin", "2020-01-01T00:00:00"),
        ("origin", "9999-01-01T00:00:00Z"),
        ("quantiles.q50", [None]),
        ("daily.dates", ["tomorrow"]),
        ("daily.max_8h", {}),
        ("inputs.stuck", {"radon": 1}),
        ("inputs.health", {"state": "unknown"}),
    ],
)
def test_decode_message_names_invalid_field(path, value):
    with pytest.raises(ValueError, match=f"{path}|year=9999"):
        ForecastDecoder().decode_message(replace_field(path, value))


@pytest.mark.parametrize(
    "payload",
    [b"", b"[]", PAYLOAD[:-1], b'{"station":"\xff"}', b'{"other":' + b"[" * 10**6],
    ids=["empty", "array", "truncated", "not UTF-8", "deeply nested"],
)
def test_decode_message_rejects_malformed_json(payload):
    with pytest.raises(ValueError, match=r"truncated|Expected|UTF-8|nested"):
        ForecastDecoder("pollutant").decode_message(payload)


def test_decode_message_with_paths_skips_other_fields():
    forecast = ForecastDecoder("daily.timezone").decode_message(replace_field("daily.dates", 0))
    assert (forecast.station, forecast.daily.timezone) == ("a", "UTC")
    assert not hasattr(forecast, "quantiles")
