"""LiteRT and XLA give the same forecasts, and neither imports the other's libraries."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from untrained import create_untrained_predictor

from helpers.commands import build_cli_environment, parse_json_lines, run_cli_process
from helpers.forecasting import RELEASED_STARTER_DIRECTORY, create_batch, predict_in_utc
from helpers.synthetic_data import generate_readings
from smogcast.domain.variables import VARIABLES
from smogcast.forecasting.inference.device import Runtime
from smogcast.forecasting.networks.registry import NETWORK_NAMES
from smogcast.model_store.model_directory import get_starter_directory, load_predictor

TABLE = generate_readings(hour_count=1000, missing_fraction=0.03)
TRAINED_MODELS = {
    "dense-attention": get_starter_directory(),
    "conv-gru-attention": RELEASED_STARTER_DIRECTORY,
}
PREDICT_WITH_XLA = """
import pickle, sys
from pathlib import Path
from smogcast.forecasting.inference.device import Runtime
from smogcast.model_store.model_directory import read_artifact
from smogcast.model_store.serialization import deserialize_predictor

batch = pickle.loads(Path("batch.pickle").read_bytes())
predictor = deserialize_predictor(read_artifact(Path(sys.argv[1])), Runtime.XLA)
Path("prediction.pickle").write_bytes(pickle.dumps(predictor.predict(batch, ["UTC"] * len(batch))))
"""


def create_varied_batch(sample_count=16):
    """Return samples that differ in which variables, weather and neighbours they have."""
    batch = create_batch(TABLE, np.linspace(100, 900, sample_count).astype(int))
    rng = np.random.default_rng(0)
    for column in range(1, len(VARIABLES)):
        batch.windows[column, :, column] = np.nan
    batch.weather[::3] = batch.weather[1, 20:] = np.nan
    batch.region[::2] = rng.normal(0, 0.3, batch.region[::2].shape)
    batch.region[::2, :, 0] = 2
    batch.coordinates[:8] = rng.uniform(-60, 60, (8, 2))
    return batch


def block_imports(*modules, settings=None):
    """Return an environment in which importing `modules` fails."""
    for module in modules:
        Path(f"{module}.py").write_text(f"raise ImportError('{module} is blocked')")
    environment = build_cli_environment(settings)
    return environment | {"PYTHONPATH": f"{Path.cwd()}:{environment.get('PYTHONPATH', '')}"}


def assert_predictions_match(actual, expected):
    np.testing.assert_allclose(actual.hourly, expected.hourly, rtol=0, atol=0.01)
    np.testing.assert_allclose(actual.daily, expected.daily, rtol=0, atol=0.01)
    for name, quantiles in expected.daily_maxima.items():
        np.testing.assert_allclose(actual.daily_maxima[name], quantiles, rtol=0, atol=0.01)
    for name, weights in expected.attention.items():
        np.testing.assert_allclose(actual.attention[name], weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_litert_matches_xla(name):
    is_trained = name in TRAINED_MODELS
    model = load_predictor(TRAINED_MODELS[name]) if is_trained else create_untrained_predictor(name)
    batch, litert = create_varied_batch(), replace(model, runtime=Runtime.LITERT)
    expected = predict_in_utc(replace(model, runtime=Runtime.XLA), batch)
    assert np.ptp(expected.hourly, axis=0).max() > 1
    assert_predictions_match(predict_in_utc(litert, batch), expected)
    singles = [predict_in_utc(litert, batch.select_rows(np.array([row]))) for row in range(16)]
    np.testing.assert_allclose([one.hourly[0] for one in singles], expected.hourly, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("directory", TRAINED_MODELS.values(), ids=TRAINED_MODELS)
def test_jax_matches_litert_without_tensorflow_or_litert(directory):
    Path("batch.pickle").write_bytes(pickle.dumps(batch := create_varied_batch()))
    environment = block_imports("tensorflow", "ai_edge_litert") | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", PREDICT_WITH_XLA, directory], env=environment, check=True)
    actual = pickle.loads(Path("prediction.pickle").read_bytes())
    assert_predictions_match(actual, predict_in_utc(load_predictor(directory), batch))


@pytest.mark.parametrize(
    "arguments",
    [
        ["forecast"],
        ["forecast", "--model", RELEASED_STARTER_DIRECTORY],
        ["backtest", "--from", "2020-04-05", "--out", "out.csv"],
    ],
    ids=["forecast", "released-model", "backtest"],
)
def test_commands_need_no_keras_on_a_cpu(arguments):
    TABLE.to_parquet("readings.parquet")
    environment = block_imports("keras", "tensorflow", "jax") | {"CUDA_VISIBLE_DEVICES": ""}
    process = run_cli_process(*arguments, "readings.parquet", env=environment)
    assert process.returncode == 0, process.stderr
    assert "XNNPACK" not in process.stderr
    assert parse_json_lines(process.stdout) if arguments[0] == "forecast" else process.stdout


@pytest.mark.parametrize("settings", ["streams"], indirect=True)
def test_forecaster_needs_no_keras_on_a_cpu(settings, spawn):
    environment = block_imports("keras", "tensorflow", "jax", settings=settings)
    environment["CUDA_VISIBLE_DEVICES"] = ""
    process = spawn("run", "--role", "forecaster", env=environment, stderr=subprocess.PIPE)
    assert "cpu (litert)" in next((line for line in process.stderr if "model ready" in line), "")


def test_forecast_is_independent_of_batch_size_and_concurrent_calls(starter):
    batch = create_varied_batch(70)
    expected = predict_in_utc(starter, batch).hourly
    selections = [np.arange(start, stop) for start, stop in [(0, 1), (1, 6), (6, 39), (39, 70)]] * 5
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(predict_in_utc, [starter] * 20, map(batch.select_rows, selections))
    for rows, result in zip(selections, results, strict=True):
        np.testing.assert_array_equal(result.hourly, expected[rows])
