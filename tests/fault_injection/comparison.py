"""The assertions on a finished run: against its input, and against a run without faults."""

import json
from collections import Counter

import numpy as np
import pandas as pd

from fault_injection.traffic import EXTRA_STATION_PREFIX, RETENTION_DAYS
from helpers.synthetic_data import compute_expected_origins
from smogcast.archive.maintenance import ArchiveMaintenance
from smogcast.streaming.kafka.clients import compute_partition
from smogcast.streaming.topics import ALERTS, BULLETINS, REJECTED

TOLERANCE = 0.0101
"""The batch size changes the order of additions, which can change the last rounded decimal."""


def assert_complete(deployment, extra_tables):
    """Assert exactly the expected forecasts, and an archive that holds them and their readings.

    Expected values come from the input alone. `extra_tables` are the correctly dated readings of
    extra stations. The other extra stations may get forecasts or not.
    """
    table = pd.concat([deployment.traffic.get_readings(deployment.hour_count), *extra_tables])
    expected, stations = compute_expected_origins(table), set(table["station"])
    published = {key for key in deployment.forecasts if key[0] in stations}
    _assert_equal_counts("forecasts", Counter(published), Counter(expected))

    archive, maintenance = deployment.archive, ArchiveMaintenance(deployment.archive)
    maintenance.compact_tables()
    maintenance.score_forecasts()
    maintenance.delete_expired_forecasts(RETENTION_DAYS)
    archived = archive.forecasts_table.read(stations=stations, columns=["station", "origin"])
    origins = archived["origin"].to_pandas().dt.strftime("%Y-%m-%dT%H:%M:%SZ")
    archived_keys = Counter(zip(archived["station"].to_pylist(), origins, strict=True))
    _assert_equal_counts("archived forecasts", archived_keys, Counter(expected))
    archived_values, sent_values = (
        Counter(rows[["station", "time", "pm25"]].dropna().itertuples(index=False, name=None))
        for rows in (archive.read_readings(stations=stations), table)
    )
    _assert_equal_counts("archived readings", archived_values, sent_values)


def assert_same_outputs(faulty, reference):
    """Assert that the regular stations' outputs agree between two deployments.

    Return the number of forecasts that had fewer neighbours in `faulty`, and so may differ.
    """
    fewer_neighbours_count = _compare_forecasts(faulty, reference)
    assert faulty.settings.kafka or not fewer_neighbours_count, (
        f"{fewer_neighbours_count} forecasts had fewer neighbours on the embedded bus"
    )
    alert_ids = Counter(alert["id"] for alert in faulty.events[ALERTS])
    assert max(alert_ids.values(), default=1) == 1, f"repeated alert: {alert_ids.most_common(1)}"
    stations, areas = set(faulty.traffic.stations), set(faulty.traffic.areas)
    if fewer_neighbours_count:
        stations -= faulty.traffic.sites.keys()
        areas.remove("Located")
    _compare_bulletins(faulty, reference, areas)
    for topic, fields, is_compared in (
        (ALERTS, ("id", "status", "origin"), lambda event: event["station"] in stations),
        (ALERTS, ("id", "status", "origin"), lambda event: event["station"] in areas),
        (REJECTED, ("reason", "message"), lambda e: EXTRA_STATION_PREFIX not in e["message"]),
    ):
        actual, expected = (
            Counter(
                tuple(map(event.get, fields)) for event in filter(is_compared, run.events[topic])
            )
            for run in (faulty, reference)
        )
        assert expected, f"the reference run published no {topic} to compare"
        _assert_equal_counts(topic, actual, expected)

    stations = faulty.traffic.stations
    pd.testing.assert_frame_equal(
        *(run.archive.read_readings(stations=stations) for run in (faulty, reference)),
        check_exact=True,
    )
    assert len(faulty.archive.weather_table.read()) == len(reference.archive.weather_table.read())
    return fewer_neighbours_count


def _compare_bulletins(faulty, reference, areas):
    """Every area has one bulletin a day. Those of `areas` also agree with the reference's."""
    if faulty.settings.kafka:
        for area, members in faulty.traffic.areas.items():
            count = faulty.settings.partitions
            partitions = {compute_partition(station.encode(), count) for station in members}
            assert len(partitions) > 1, f"the stations of {area} share one partition"
    actual, expected = (
        Counter(
            (event["area"], event["id"], event["origin"], *event["stations"])
            + (event["headline"],) * (event["area"] in areas)
            for event in run.events[BULLETINS]
        )
        for run in (faulty, reference)
    )
    _assert_equal_counts(BULLETINS, actual, expected)
    for area in faulty.traffic.areas:
        dates = [event["date"] for event in faulty.events[BULLETINS] if event["area"] == area]
        assert len(dates) >= max(faulty.hour_count // 24 - 2, 1), f"{area} has only {dates}"
        assert dates == [*pd.date_range(dates[0], dates[-1]).strftime("%Y-%m-%d")], (
            f"{area}: {dates}"
        )


def _compare_forecasts(faulty, reference):
    fewer_neighbours_count = with_neighbours_count = 0
    for key, message in reference.forecasts.items():
        actual, expected = json.loads(faulty.forecasts[key]), json.loads(message)
        actual_count, expected_count = (f["inputs"].pop("neighbours") for f in (actual, expected))
        assert actual_count <= expected_count, (
            f"{key}: {actual_count} > {expected_count} neighbours"
        )
        numbers = [_pop_numbers(forecast) for forecast in (actual, expected)]
        del actual["issued_at"], expected["issued_at"]
        if actual_count < expected_count:
            fewer_neighbours_count += 1
            for forecast in (actual, expected):
                forecast["inputs"].pop("health", None)  # It depends on the neighbours too.
        else:
            with_neighbours_count += actual_count > 0
            difference = np.abs(np.subtract(*numbers)).max()
            assert difference < TOLERANCE, f"{key}: quantiles differ by {difference}"
        assert actual == expected, f"{key}: {actual} != {expected}"
    assert with_neighbours_count, "no forecast with neighbours was compared"
    return fewer_neighbours_count


def _pop_numbers(forecast):
    """Remove the network's outputs from `forecast`, and return its hourly and daily quantiles."""
    del forecast["attention"]
    groups = [forecast.pop("quantiles")]
    groups += [forecast["daily"].pop(name, {}) for name in ("quantiles", "max_8h", "max_1h")]
    return [value for group in groups for values in group.values() for value in values]


def _assert_equal_counts(name, actual, expected):
    missing, unexpected = expected - actual, actual - expected
    assert actual == expected, (
        f"{name}: {missing.total()} missing, first {sorted(missing)[:5]}; "
        f"{unexpected.total()} unexpected, first {sorted(unexpected)[:5]}"
    )
