"""The stages that store the latest forecasts and the recent rejections."""

import json

from hypothesis import given
from hypothesis import strategies as st

from helpers.fake_bus import SINGLE_PARTITION_BUS
from helpers.forecaster_driver import apply_patches
from helpers.synthetic_data import format_hour, get_hour_timestamp
from helpers.web import create_current_forecast
from smogcast.daemon.materialized_views import (
    MAX_MESSAGE_LENGTH,
    MAX_REJECTION_COUNT,
    LatestForecasts,
    RecentRejections,
)
from smogcast.domain.events import Rejection
from smogcast.streaming.records import Record
from smogcast.streaming.state.forecast_summaries import SUMMARY_ENTRIES, decode_tables


def process_batches(stage, batches, restarts=()):
    """Return the stored entries. The state is restored after each batch index in `restarts`."""
    entries, state = {}, stage.restore_state({})
    for batch_index, batch in enumerate(batches):
        stage.process_batch(batch, {0: state}, SINGLE_PARTITION_BUS, publish=True)
        apply_patches(entries, state.take_patches(snapshot=not batch_index))
        state = stage.restore_state(entries) if batch_index in restarts else state
    return entries


def create_record(station, median, pollutant="pm25"):
    message = create_current_forecast(str(station), median, pollutant=pollutant)
    return Record(0, 0, 0, message.key, message.value)


def read_medians(entries):
    """Return tomorrow's median in the `days` columns, by the entry name of each forecast."""
    stations, columns = decode_tables([entries])
    return {
        f"{pollutant}:{station}": row["quantiles"][1, 0, 3]
        for pollutant, table in columns.items()
        for station, row in zip(stations, table.days, strict=True)
        if row["origin"]
    }


INITIAL_RECORDS = [create_record(station, 2) for station in range(70)]
UPDATE = st.tuples(st.integers(60, 75), st.integers(3, 500), st.sampled_from(["pm25", "o3"]))


@given(st.lists(st.lists(UPDATE, max_size=5), max_size=5), st.sets(st.integers(0, 5)))
def test_latest_forecasts_are_independent_of_batching_and_restarts(update_batches, restarts):
    batches = [INITIAL_RECORDS] + [
        [create_record(*update) for update in batch] for batch in update_batches
    ]
    entries = process_batches(LatestForecasts(), batches, restarts)
    expected = {
        f"{json.loads(record.value)['pollutant']}:{record.key.decode()}": record.value
        for batch in batches
        for record in batch
    }
    assert {name: entries[name] for name in entries if name not in SUMMARY_ENTRIES} == expected
    assert read_medians(entries) == {
        name: json.loads(value)["quantiles"]["q50"][0] for name, value in expected.items()
    }


def test_invalid_forecast_records_are_skipped():
    valid_record = create_record("a", 5)
    fields = json.loads(valid_record.value)
    empty = {name: [] for name in fields["quantiles"]}
    corruptions = [{"quantiles": empty}, {"daily": fields["daily"] | {"quantiles": empty}}]
    corruptions += [{"daily": fields["daily"] | {"timezone": "Mars"}}]
    values = [
        b"",
        b"\xff",
        b"{}",
        *(json.dumps(fields | corruption).encode() for corruption in corruptions),
    ]
    batch = [valid_record, *(valid_record._replace(value=value) for value in values)]
    assert process_batches(LatestForecasts(), [batch])["pm25:a"] == valid_record.value


def test_retired_station_is_evicted_after_30_days():
    def create_dated_record(station, day):
        message = create_current_forecast(
            station, 5 + day, 24 * day, issued_at=format_hour(24 * day)
        )
        return Record(0, 0, get_hour_timestamp(24 * day) * 1000, message.key, message.value)

    stage = LatestForecasts()
    entries = process_batches(
        stage, [[create_dated_record("retired", 0), create_dated_record("active", 2)]]
    )
    table = stage.restore_state(entries)
    stage.handle_timer(get_hour_timestamp(24 * 31), {0: table})
    apply_patches(entries, table.take_patches(snapshot=False))
    assert entries == process_batches(stage, [[create_dated_record("active", 2)]])


def test_expired_pollutant_is_evicted_without_its_station():
    old = create_current_forecast("a", 5, 0, issued_at=format_hour(0))
    stage = LatestForecasts()
    records = [Record(0, 0, 0, old.key, old.value), create_record("a", 70, "o3")]
    table = stage.restore_state(entries := process_batches(stage, [records]))
    stage.handle_timer(get_hour_timestamp(24 * 31), {0: table})
    apply_patches(entries, table.take_patches(snapshot=False))
    assert read_medians(entries) == {"o3:a": 70}


def test_table_stored_without_health_and_days_is_extended():
    stage = LatestForecasts()
    entries = process_batches(stage, [INITIAL_RECORDS])
    del entries["health"], entries["days"]
    table, record = stage.restore_state(entries), create_record(3, 9)
    fields = json.loads(record.value)
    fields["inputs"]["health"] = {"state": "faulty", "cause": "stuck"}
    faulty = record._replace(value=json.dumps(fields).encode())
    stage.process_batch([faulty], {0: table}, SINGLE_PARTITION_BUS, publish=True)
    apply_patches(entries, table.take_patches(snapshot=False))
    stations, _ = decode_tables([entries])
    assert read_medians(entries) == {f"pm25:{name}": 9 if name == "3" else 2 for name in stations}
    assert entries["health"] == bytes([1, *(3 * (station == "3") for station in stations)])


def test_rejections_are_limited_in_count_and_length():
    def create_rejection_record(offset):
        event = Rejection(reason="r", topic="t", partition=0, offset=offset, message="顺" * 3000)
        return Record(0, offset, 1000 + offset, None, event.model_dump_json().encode())

    batches = [
        list(map(create_rejection_record, range(start, start + 300))) for start in (0, 300, 600)
    ]
    rejections = [
        json.loads(value) for value in process_batches(RecentRejections(), batches, [1]).values()
    ]
    assert sorted(rejection["offset"] for rejection in rejections) == list(
        range(900 - MAX_REJECTION_COUNT, 900)
    )
    assert (rejections[0]["message"], rejections[0]["truncated"]) == (
        "顺" * MAX_MESSAGE_LENGTH,
        True,
    )


def test_noisy_station_does_not_evict_rejections_of_others():
    value = Rejection(reason="r", topic="t", partition=0, offset=0).model_dump_json().encode()
    keys = [b"quiet", *[b"noisy"] * 2 * MAX_REJECTION_COUNT]
    records = [Record(0, offset, offset, key, value) for offset, key in enumerate(keys)]
    names = sorted(process_batches(RecentRejections(), [records]))
    assert (len(names), names[0].rpartition(":")[2]) == (MAX_REJECTION_COUNT, "quiet")
    assert int(names[-1].partition(":")[0]) == len(keys) - 1
