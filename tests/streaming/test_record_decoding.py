"""Compares the decoder of Kafka's record batches with kafka-python's own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.errors import CorruptRecordError
from kafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from smogcast.streaming.kafka.record_decoding import decode_batch
from smogcast.streaming.records import Record

OPTIONAL_BYTES = st.none() | st.binary(max_size=200)
HEADERS = st.lists(st.tuples(st.text(max_size=3), OPTIONAL_BYTES), max_size=2)
MESSAGES = st.tuples(st.integers(0, 2**50), OPTIONAL_BYTES, OPTIONAL_BYTES, HEADERS)
LOW_ATTRIBUTES_BYTE = DefaultRecordBatch.ATTRIBUTES_OFFSET + 1


def encode_batch(messages, compression_type=0):
    builder = DefaultRecordBatchBuilder(2, compression_type, False, -1, -1, -1, 2**20)
    for index, message in enumerate(messages):
        builder.append(100 * index, *message)  # Offsets have gaps, as after compaction.
    encoded = builder.build()
    encoded[:8] = (5000).to_bytes(8)  # The broker assigns the base offset.
    return encoded


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(MESSAGES, min_size=1, max_size=5), st.integers(0, 4), st.booleans())
def test_decode_batch_matches_kafka_python(messages, compression_type, has_append_time):
    encoded = encode_batch(messages, compression_type)
    encoded[LOW_ATTRIBUTES_BYTE] |= has_append_time * DefaultRecordBatch.TIMESTAMP_TYPE_MASK
    assert decode_batch(DefaultRecordBatch(encoded), 3) == [
        Record(3, raw.offset, raw.timestamp, raw.key, raw.value or b"")
        for raw in DefaultRecordBatch(encoded)
    ]


@pytest.mark.parametrize("size_change", [-12, -3, 1])
def test_decode_batch_with_wrong_size_raises(size_change):
    encoded = encode_batch([(0, b"a", b"value", [])] * 2)
    resized = (encoded + bytes(1))[: len(encoded) + size_change]
    with pytest.raises(CorruptRecordError, match="offset=5000"):
        decode_batch(DefaultRecordBatch(resized), 0)


def test_decode_batch_with_value_beyond_its_record_raises():
    encoded = encode_batch([(0, b"a", b"value", [])] * 2)
    encoded[encoded.index(b"value") - 1] += 2  # Adds 1 to the zigzag-encoded size.
    with pytest.raises(CorruptRecordError, match="offset=5000"):
        decode_batch(DefaultRecordBatch(encoded), 0)
