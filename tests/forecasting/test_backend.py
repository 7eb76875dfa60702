"""Backend startup, and the fallback from a simulated GPU to the CPU."""

from dataclasses import replace
from pathlib import Path
from threading import Event

import pytest
import structlog

from helpers.commands import build_cli_environment, run_cli_process
from helpers.forecasting import STARTER_ARTIFACT
from helpers.synthetic_data import generate_readings
from smogcast.daemon.forecaster.model_reloader import ModelReloader
from smogcast.domain.errors import BackendError
from smogcast.forecasting import backend
from smogcast.model_store.decisions import Decision
from smogcast.model_store.store import ModelStore
from smogcast.runtime.settings import Settings


@pytest.fixture
def simulated_gpu(monkeypatch):
    monkeypatch.setattr(backend, "_has_gpu", lambda: True)
    monkeypatch.setattr(backend, "_gpu_failed", Event())


def create_device_error():
    import tensorflow as tf

    return tf.errors.InternalError(None, None, "device lost")


def raise_unless_on_cpu(error):
    from tensorflow.python.eager import context

    if "CPU" not in context.context().device_name:
        raise error
    return "result"


def test_device_error_switches_to_cpu_and_is_logged_once(simulated_gpu):
    assert backend.describe_device().startswith("gpu")
    with structlog.testing.capture_logs() as logs:
        for _ in range(2):
            result = backend.run_with_cpu_fallback(
                lambda: raise_unless_on_cpu(create_device_error())
            )
            assert result == "result"
    assert [(entry["log_level"], entry["reason"]) for entry in logs] == [("error", "device lost")]
    assert backend.describe_device().startswith("cpu")


def test_device_error_that_repeats_on_cpu_keeps_the_gpu(simulated_gpu):
    error = create_device_error()

    def raise_error():
        raise error

    with pytest.raises(type(error)):
        backend.run_with_cpu_fallback(raise_error)
    assert backend.describe_device().startswith("gpu")


def test_other_error_propagates_without_retry_on_cpu(simulated_gpu):
    with pytest.raises(ValueError, match="not a device error"):
        backend.run_with_cpu_fallback(lambda: raise_unless_on_cpu(ValueError("not a device error")))
    assert backend.describe_device().startswith("gpu")


def test_failed_conversion_does_not_mark_the_model_damaged(monkeypatch):
    Path("tensorflow.py").write_text("raise ImportError('TensorFlow is not installed')")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=":")
    monkeypatch.setenv("SMOGCAST_CACHE", "cache")
    manifest = STARTER_ARTIFACT.manifest.model_copy(update={"horizon": 25})
    store = ModelStore(Settings().models_url, "pm25")
    name = store.add_version(replace(STARTER_ARTIFACT, manifest=manifest), "")
    store.record_decision(Decision(action="promote", version=name, reason=""))
    with pytest.raises(BackendError, match=r"dense-attention .* TensorFlow is not installed"):
        ModelReloader(store)
    assert [decision.action for decision in store.read_decisions()] == ["add", "promote"]


@pytest.mark.parametrize(("name", "remedy"), [("jax", "jax extra"), ("torch", "tensorflow or jax")])
def test_backend_startup_failure_is_reported_without_a_traceback(name, remedy):
    Path("jax.py").write_text("raise ImportError('JAX is not installed')")
    generate_readings(hour_count=1000).to_parquet("readings.parquet")
    environment = build_cli_environment() | {"KERAS_BACKEND": name}
    environment["PYTHONPATH"] = f"{Path.cwd()}:{environment.get('PYTHONPATH', '')}"
    process = run_cli_process("train", "readings.parquet", "--out", "model", env=environment)
    assert process.returncode == 1
    assert remedy in process.stderr
    assert "Traceback" not in process.stderr
