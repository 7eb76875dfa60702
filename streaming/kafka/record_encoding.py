"""Appends messages to a producer's open batch. Like `workarounds`, it uses private API.

`KafkaProducer.send` creates a future for each record, and copies its value several times.
"""

import time
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Final

from kafka.record.util import encode_varint

from smogcast.streaming.records import Message

_NO_ATTRIBUTES: Final = b"\0"
_NO_HEADERS: Final = b"\0"


@lru_cache(maxsize=2**14)
def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    encode_varint(value, encoded.append)
    return bytes(encoded)


def append_messages(
    records: Any, messages: Iterable[Message], timestamp_ms: int, max_batch_bytes: int
) -> int:
    """Append `messages` to a `MemoryRecordsBuilder` that has a record. Return how many fitted.

    Stops at a message without a key, or with a timestamp, which the broker could refuse by itself.
    """
    builder, offset = records._builder, records.next_offset()
    prefix = _NO_ATTRIBUTES + _encode_varint(timestamp_ms - builder._first_timestamp)
    free_bytes = max_batch_bytes - builder.size()
    parts: list[bytes] = []
    for _, key, value, timestamp, _ in messages:
        if key is None or timestamp is not None:
            break
        key_size, value_size = _encode_varint(len(key)), _encode_varint(len(value))
        head = b"".join((prefix, _encode_varint(offset), key_size, key, value_size))
        encoded_size = _encode_varint(size := len(head) + len(value) + len(_NO_HEADERS))
        if (free_bytes := free_bytes - len(encoded_size) - size) < 0:
            break
        parts += encoded_size, head, value, _NO_HEADERS
        offset += 1
    if count := offset - records.next_offset():
        builder._buffer += b"".join(parts)
        builder._max_timestamp = max(builder._max_timestamp, timestamp_ms)
        builder._last_offset = offset - 1
        builder._num_records = records._next_offset = offset
    return int(count)


def fill_open_batch(
    producer: Any, future: Any, messages: Iterable[Message], max_batch_bytes: int
) -> int:
    """Call `append_messages` on the batch of the record `future`, unless that has been sent.

    The messages have the outcome of `future`, given `workarounds.disable_batch_splits`.
    """
    accumulator, batch_future = producer._accumulator, future._produce_future
    with accumulator._tp_lock(batch_future.topic_partition):
        batches = accumulator._batches[batch_future.topic_partition]
        if not batches or batches[-1].produce_future is not batch_future:
            return 0  # The batch has been sent, or the record has failed.
        if (records := batches[-1].records).is_full():  # Also if it is closed, awaiting a retry.
            return 0
        return append_messages(records, messages, int(time.time() * 1000), max_batch_bytes)
