"""The stored names in `manifest.json` and `arrays.npz`. A change here breaks users' models."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from untrained import create_untrained_predictor

from helpers.forecasting import RELEASED_STARTER_ARTIFACT, RELEASED_STARTER_DIRECTORY
from smogcast.domain.errors import CorruptStateError
from smogcast.domain.variables import VARIABLE_SPECS
from smogcast.forecasting.networks.registry import NETWORK_NAMES
from smogcast.model_store.artifact import ModelArtifact
from smogcast.model_store.serialization import deserialize_predictor, serialize_predictor

RELEASED_VARIABLES = [
    "pm25", "pm10", "so2", "no2", "co", "o3",
    "temperature", "pressure", "dew_point", "rain", "wind_speed", "wind_direction",
]  # fmt: skip
MEMBER_WEIGHT_COUNTS = {
    "channels": 2, "pick": 2, "spans": 2, "when": 2, "state": 2, "sectors": 2, "where": 2,
    "region": 1, "arriving": 1, "shift": 1, "hours": 2, "later": 3, "weather": 2, "setting": 2,
    "start": 2, "gru": 3, "head": 2,
}  # fmt: skip
DENSE_ATTENTION_LAYERS = [
    "embedding", "block0_norm", "block0_in", "block0_out", "block1_norm", "block1_in", "block1_out",
    "encoder_norm", "context", "sector_query", "sector_in", "code", "sector_head", "lead",
    "lead_gain", "variable_queries", "variable_in", "lead_block", "span_queries", "lead_head",
    "provider", "weather_query", "weather_in", "weather_adjacent", "weather_rates", "weather_gain",
    "weather_block", "weather_trust", "weather_head", "regression_head", "regression_trust",
    "location_query", "location_coefficients",
]  # fmt: skip
WEIGHT_COUNTS = {
    "dense-attention": dict.fromkeys(DENSE_ATTENTION_LAYERS, 2) | {"variable_head": 1},
    "conv-gru-attention": {
        f"{member}_{layer}": count
        for member in ("m0", "m1")
        for layer, count in MEMBER_WEIGHT_COUNTS.items()
    },
    "cnn-bilstm-attention": {
        "cnn": 2,
        "bilstm": 6,
        "states": 2,
        "scores": 2,
        "dense": 2,
        "leads": 2,
    },
    "att-bilstm": {"hours": 6, "scores": 2, "context": 6, "leads": 2},
}
MIN_MAX_KEYS = {f"scaling/{name}" for name in ("mean", "origin", "unit", "minimum", "maximum")}


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_array_keys_are_unchanged(name):
    expected = {"taught", "calibration/hourly", "calibration/daily"}
    for layer, count in WEIGHT_COUNTS[name].items():
        expected |= {f"weights/{layer}/{index}" for index in range(count)}
    if name in ("cnn-bilstm-attention", "att-bilstm"):
        expected |= MIN_MAX_KEYS
    artifact = serialize_predictor(create_untrained_predictor(name), [])
    with np.load(io.BytesIO(artifact.arrays)) as arrays:
        assert set(arrays) == expected


def test_reserialized_starter_has_same_arrays_and_records_its_variables():
    starter = deserialize_predictor(RELEASED_STARTER_ARTIFACT)
    artifact = serialize_predictor(starter, RELEASED_STARTER_ARTIFACT.manifest.trained_on)
    assert artifact.arrays == RELEASED_STARTER_ARTIFACT.arrays
    released = json.loads((RELEASED_STARTER_DIRECTORY / "manifest.json").read_text())
    actual = json.loads(artifact.to_files()["manifest.json"])
    assert actual == released | {"variables": RELEASED_VARIABLES}


def test_manifest_without_variables_has_the_released_ones_and_keeps_its_bytes():
    assert list(RELEASED_STARTER_ARTIFACT.manifest.variables) == RELEASED_VARIABLES
    for name, content in RELEASED_STARTER_ARTIFACT.to_files().items():
        assert content == (RELEASED_STARTER_DIRECTORY / name).read_bytes()


def test_typical_levels_are_those_that_stored_models_were_trained_with():
    levels = [VARIABLE_SPECS[name].typical_level for name in RELEASED_VARIABLES[:6]]
    assert levels == [40, 70, 10, 35, 900, 60]


def test_network_variables_survive_serialization():
    predictor = create_untrained_predictor("att-bilstm")
    network = replace(predictor.network, variables=tuple(RELEASED_VARIABLES[:7]))
    predictor = replace(predictor, network=network, trained_inputs=frozenset({"pm25", "o3"}))
    loaded = deserialize_predictor(serialize_predictor(predictor, []))
    assert (loaded.network, loaded.trained_inputs) == (network, {"pm25", "o3"})


def test_variables_that_do_not_match_the_input_mask_raise():
    manifest = RELEASED_STARTER_ARTIFACT.manifest.model_copy(update={"variables": ("pm25",)})
    with pytest.raises(CorruptStateError, match="damaged"):
        deserialize_predictor(ModelArtifact(manifest, RELEASED_STARTER_ARTIFACT.arrays))


def test_weight_with_wrong_shape_raises_with_its_name():
    starter = deserialize_predictor(RELEASED_STARTER_ARTIFACT)
    weights = starter.weights | {"m0_pick/1": np.zeros(3, np.float32)}
    with pytest.raises(CorruptStateError, match=r"'m0_pick/1' has shape \(3,\).* expects \(13,\)"):
        replace(starter, weights=weights)
