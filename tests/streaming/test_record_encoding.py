"""Compares the encoder of Kafka's records with kafka-python's own."""

from itertools import takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.record.memory_records import MemoryRecordsBuilder

from smogcast.streaming.kafka.record_encoding import append_messages
from smogcast.streaming.records import Message

FIRST_TIMESTAMP = 1_800_000_000_000
VALUES = st.binary(max_size=70) | st.sampled_from([bytes(8191), bytes(8192)])


def create_builder(max_batch_bytes):
    builder = MemoryRecordsBuilder(2, 0, max_batch_bytes)
    builder.append(FIRST_TIMESTAMP, b"first", b"value")
    return builder


def get_batch(builder):
    builder.close()
    return builder.next_offset(), bytes(builder.buffer())


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.binary(max_size=70), VALUES), max_size=4),
    st.sampled_from([1, 40]),
    st.integers(-(2**40), 2**40),
    st.integers(80, 300) | st.just(2**20),
)
def test_append_messages_matches_kafka_python(pairs, repeat_count, delta_ms, max_batch_bytes):
    pairs, timestamp = pairs * repeat_count, FIRST_TIMESTAMP + delta_ms
    actual, expected = create_builder(max_batch_bytes), create_builder(max_batch_bytes)
    fitting_pairs = [*takewhile(lambda pair: expected.append(timestamp, *pair), pairs)]
    messages = [Message("topic", *pair) for pair in pairs]
    assert append_messages(actual, messages, timestamp, max_batch_bytes) == len(fitting_pairs)
    for builder in (actual, expected):
        builder.append(timestamp, b"last", b"value")
    assert get_batch(actual) == get_batch(expected)


@pytest.mark.parametrize("other", [Message("topic", None, b"2"), Message("topic", b"a", b"2", 5)])
def test_append_messages_stops_at_missing_key_or_own_timestamp(other):
    messages = [Message("topic", b"a", b"1"), other, Message("topic", b"a", b"3")]
    assert append_messages(create_builder(1000), messages, FIRST_TIMESTAMP, 1000) == 1
