"""Replacing the champion while the forecaster is running."""

import hashlib
import json
import os
import signal
from contextlib import closing
from dataclasses import replace
from threading import Event, Thread

import numpy as np
import pytest
from untrained import create_untrained_predictor

from helpers.commands import build_cli_environment
from helpers.polling import read_topic_events, wait_until
from helpers.synthetic_data import (
    compute_expected_origins,
    create_perturbed_version,
    create_reading_messages,
    generate_readings,
    list_forecast_keys,
)
from smogcast.application.factories import open_model_store
from smogcast.daemon.forecaster.model_reloader import ModelReloader
from smogcast.forecasting.task import ForecastTask
from smogcast.model_store.artifact import ModelArtifact
from smogcast.model_store.decisions import Decision
from smogcast.model_store.promotion import promote_version
from smogcast.model_store.serialization import serialize_predictor
from smogcast.runtime.settings import Settings
from smogcast.streaming.topics import FORECASTS


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["kafka"], indirect=True)
def test_twenty_swaps_across_networks_neither_skip_nor_repeat_forecasts(
    settings, bus, spawn, starter
):
    store = open_model_store(settings, "pm25")
    untrained_models = [
        create_untrained_predictor("cnn-bilstm-attention", ForecastTask("pm25", horizon=144)),
        create_untrained_predictor("att-bilstm", ForecastTask("pm25", window=24, horizon=24)),
    ]
    versions = [store.add_version(create_perturbed_version(seed), "") for seed in range(18)]
    versions[6:6] = [
        store.add_version(serialize_predictor(model, []), "") for model in untrained_models
    ]
    station_ids = [f"s{number}" for number in range(12)]
    partitions = {bus.get_partition(station_id.encode()) for station_id in station_ids}
    assert len(partitions) == settings.partitions
    table, sent_row_counts, stop = generate_readings(station_ids, hour_count=4000), [], Event()
    env = build_cli_environment(settings)
    workers = [spawn("run", "--role", "forecaster", env=env) for _ in range(2)]

    def send_readings():
        for _, hour_rows in table.groupby("time"):
            bus.send(create_reading_messages(hour_rows))
            sent_row_counts.append(len(hour_rows))
            if stop.wait(0.1 if len(sent_row_counts) > 24 else 0):
                return

    model_by_station = {}
    with closing(bus.follow_topic(FORECASTS, from_start=True)) as follower:

        def is_served_everywhere(version):
            for forecast in (json.loads(record.value) for record in follower.poll(0.05)):
                model_by_station[forecast["station"]] = forecast["model"]
            return model_by_station == dict.fromkeys(station_ids, version)

        (sender := Thread(target=send_readings)).start()
        try:
            wait_until(lambda: is_served_everywhere(starter.name))
            for version in versions:
                promote_version(store, version, "")
                wait_until(lambda version=version: is_served_everywhere(version))
        finally:
            stop.set()
            sender.join()
    expected_origins = compute_expected_origins(table[: sum(sent_row_counts)])
    wait_until(lambda: len(read_topic_events(bus, FORECASTS)) >= len(expected_origins))
    for worker in workers:
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(30) == 0
    forecasts = read_topic_events(bus, FORECASTS)
    assert list_forecast_keys(forecasts) == sorted(expected_origins)
    served_versions = [forecast["model"] for forecast in forecasts if forecast["station"] == "s0"]
    assert list(dict.fromkeys(served_versions)) == [starter.name, *versions]
    shapes_by_network = {
        forecast["model"].rpartition("-")[0]: (
            len(forecast["quantiles"]["q50"]),
            len(forecast["daily"]["dates"]),
            {name: len(weights) for name, weights in forecast["attention"].items()},
        )
        for forecast in forecasts
    }
    lead_count, day_count, attention_sizes = shapes_by_network.pop(starter.network.name)
    assert (lead_count, day_count) == (48, 2)
    assert attention_sizes["time_edges"] == attention_sizes["time"] + 1
    assert shapes_by_network == {
        "cnn-bilstm-attention": (144, 6, {"variables": 13}),
        "att-bilstm": (24, 1, {"time": 24, "time_edges": 25}),
    }


def add_truncated_version(store, starter):
    version = store.add_version(create_perturbed_version(1), "")
    os.truncate(f"{Settings().models_url}/pm25/versions/{version}/arrays.npz", 5000)
    return version


def add_version_with_nan_weights(store, starter):
    return store.add_version(create_perturbed_version(1, relative_noise=np.nan), "")


def add_uncalibrated_version(store, starter):
    return store.add_version(serialize_predictor(replace(starter, calibration={}), []), "")


def add_version_with_wrong_network(store, starter):
    artifact = create_perturbed_version(1)
    update = {"network": "cnn-bilstm-attention", "revision": 1}
    manifest = artifact.manifest.model_copy(update=update)
    return store.add_version(ModelArtifact(manifest, artifact.arrays), "")


def add_version_with_invalid_arrays(store, starter):
    update = {"sha256": hashlib.sha256(b"invalid").hexdigest()}
    manifest = create_perturbed_version(1).manifest.model_copy(update=update)
    return store.add_version(ModelArtifact(manifest, b"invalid"), "")


@pytest.mark.parametrize(
    "add_invalid_version",
    [
        add_truncated_version,
        add_version_with_nan_weights,
        add_uncalibrated_version,
        add_version_with_wrong_network,
        add_version_with_invalid_arrays,
    ],
)
def test_reloader_refuses_invalid_champion_and_keeps_previous_model(add_invalid_version, starter):
    store = open_model_store(Settings(), "pm25")
    reloader, invalid_version = ModelReloader(store), add_invalid_version(store, starter)
    store.record_decision(Decision(action="promote", version=invalid_version, reason=""))
    assert not reloader.reload_model()
    assert not reloader.reload_model()
    *_, promotion, refusal = store.read_decisions()
    assert promotion.action == "promote"
    assert (refusal.action, refusal.version) == ("refuse", invalid_version)
    assert reloader.model.name == ModelReloader(store).model.name == starter.name

    valid_version = store.add_version(create_perturbed_version(2), "")
    promote_version(store, valid_version, "")
    assert reloader.reload_model()
    assert reloader.model.name == valid_version
