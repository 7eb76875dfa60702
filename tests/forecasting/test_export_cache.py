"""The bundled LiteRT exports, and the cache of other exports."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from untrained import create_untrained_predictor

from helpers.forecasting import create_dataset, predict_in_utc
from helpers.synthetic_data import generate_readings
from smogcast.domain.errors import CorruptStateError
from smogcast.forecasting.calibration.graph import CalibrationGraph
from smogcast.forecasting.inference.bundled_exports import list_bundled_graphs
from smogcast.forecasting.inference.device import Runtime
from smogcast.forecasting.inference.litert import cache
from smogcast.forecasting.inference.litert.export import GraphExport, ModelTemplate
from smogcast.forecasting.task import ForecastTask

UNBUNDLED_GRAPH = CalibrationGraph(72, is_point_forecast=True, has_maxima=False)
TEMPLATE = ModelTemplate(b"content", np.array([1, 0], np.int32))
EXPORT_BYTES = GraphExport(["input"], ["output"], {"dense/0": (2,)}, {2: TEMPLATE}).to_bytes()


@pytest.fixture
def conversions(monkeypatch):
    """Replace the converter's process, and return the list of its calls."""
    calls = []

    def convert_in_subprocess(definitions):
        calls.append(definitions)
        time.sleep(0.05)
        return [EXPORT_BYTES]

    monkeypatch.setenv("SMOGCAST_CACHE", "cache")
    monkeypatch.setattr(cache, "convert_in_subprocess", convert_in_subprocess)
    return calls


def load_template_content(_=None):
    """Load the export as a new process would."""
    return cache.load_export.__wrapped__(UNBUNDLED_GRAPH).templates[2].content


def test_bundled_exports_match_the_source_code():
    actual = {path.name for path in cache.BUNDLE_DIRECTORY.glob("*.npz")}
    remedy = "Run `python -m smogcast.forecasting.inference.bundled_exports`."
    assert actual == set(list_bundled_graphs()), remedy


def test_export_name_changes_with_the_source_code(monkeypatch):
    original_name, read_bytes = cache.compute_export_name(UNBUNDLED_GRAPH), Path.read_bytes
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: read_bytes(path) + b"#" * (path.name == "daily.py")
    )
    assert cache.compute_export_name(UNBUNDLED_GRAPH) != original_name


def test_concurrent_loads_convert_once(conversions):
    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(load_template_content, range(4))) == {TEMPLATE.content}
    assert conversions == [[UNBUNDLED_GRAPH]]


@pytest.mark.parametrize("length", [0, 100])
def test_truncated_export_is_converted_again(conversions, length):
    load_template_content()
    (path,) = Path("cache/litert").glob("*.npz")
    path.write_bytes(EXPORT_BYTES[:length])
    assert load_template_content() == TEMPLATE.content
    assert path.read_bytes() == EXPORT_BYTES
    assert len(conversions) == 2


def test_changed_byte_is_detected_or_has_no_effect():
    for index in range(len(EXPORT_BYTES)):
        content = bytearray(EXPORT_BYTES)
        content[index] ^= 0x55
        try:
            export = GraphExport.from_bytes(bytes(content))
        except CorruptStateError:
            continue
        assert export.to_bytes() == EXPORT_BYTES


def test_unwritable_cache_directory_does_not_prevent_loading(conversions):
    Path("cache").touch()  # Unlike permissions, a file in the directory's place also stops root.
    assert load_template_content() == TEMPLATE.content


@pytest.mark.slow
def test_model_with_another_horizon_is_converted_in_a_child_process(monkeypatch):
    monkeypatch.setenv("SMOGCAST_CACHE", "cache")
    task = ForecastTask("pm25", window=30, horizon=75)
    model = replace(create_untrained_predictor("att-bilstm", task), runtime=Runtime.LITERT)
    dataset = create_dataset(generate_readings(hour_count=200), task)
    batch, _ = dataset.create_batch(np.array([60, 90]), np.random.default_rng(0))
    expected = predict_in_utc(replace(model, runtime=Runtime.XLA), batch)
    actual = predict_in_utc(model, batch)
    np.testing.assert_allclose(actual.hourly, expected.hourly, atol=0.01)
    np.testing.assert_allclose(actual.daily, expected.daily, atol=0.01)
    assert len(list(Path("cache/litert").glob("*.npz"))) == 2
