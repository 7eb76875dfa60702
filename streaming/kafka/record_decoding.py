"""Decodes fetched batches straight to `Record`. Like `workarounds`, it uses private API.

kafka-python's decoder creates two objects and reads about twenty properties for each record.
"""

from collections.abc import Iterator
from typing import Any

from kafka.consumer.fetcher import Fetcher
from kafka.errors import CorruptRecordError
from kafka.protocol.consumer import IsolationLevel
from kafka.record.util import decode_varint

from smogcast.streaming.records import Record


def decode_batch(batch: Any, partition: int) -> list[Record]:
    """Decode a `DefaultRecordBatch`, without its records' headers. Raises CorruptRecordError."""
    batch._maybe_uncompress()
    data, end, records = bytes(batch._buffer), batch._pos, []
    base_offset, has_append_time = batch.base_offset, batch.timestamp_type == batch.LOG_APPEND_TIME
    base_timestamp = batch.max_timestamp if has_append_time else batch.first_timestamp
    try:
        for _ in range(batch.records_count):
            size, start = decode_varint(data, end)
            end = start + size
            timestamp_delta, position = decode_varint(data, start + 1)  # After the attributes.
            offset_delta, position = decode_varint(data, position)
            key_size, position = decode_varint(data, position)
            key = None
            if key_size >= 0:
                key, position = data[position : position + key_size], position + key_size
            value_size, position = decode_varint(data, position)
            if position + value_size >= end:  # The count of headers follows the value.
                raise ValueError(f"value_size={value_size} exceeds the record's size={size}")
            timestamp = base_timestamp if has_append_time else base_timestamp + timestamp_delta
            value = data[position : position + value_size]  # Empty for null, whose size is -1.
            records.append(Record(partition, base_offset + offset_delta, timestamp, key, value))
    except (IndexError, ValueError) as error:
        raise CorruptRecordError(f"Cannot decode the batch at offset={base_offset}") from error
    if end != len(data):
        raise CorruptRecordError(
            f"The batch at offset={base_offset} has {len(data)} bytes, expected {end}"
        )
    return records


class _PartitionRecords(Fetcher.PartitionRecords):  # type: ignore[misc]
    next_fetch_offset: int

    def _unpack_records(self, partition: Any, batches: Any, *_: Any) -> Iterator[Record]:
        """Every batch has format 2, because a topic with an older one allows no transactions."""
        while (batch := batches.next_batch()) is not None:
            if not batch.validate_crc():
                raise CorruptRecordError(
                    f"The batch at offset={batch.base_offset} of {partition} has a wrong checksum"
                )
            self.leader_epoch = batch.leader_epoch
            if not (self._track_aborted_batch(batch) or batch.is_control_batch):
                for record in decode_batch(batch, partition.partition):
                    self.next_fetch_offset = record.offset + 1
                    yield record
            self.next_fetch_offset = batch.next_offset  # Compaction can remove the last records.
        self.drain()

    def _track_aborted_batch(self, batch: Any) -> bool:
        """Update the producers with an aborted transaction, and return whether to skip `batch`."""
        if self.isolation_level != IsolationLevel.READ_COMMITTED or not batch.has_producer_id():
            return False
        self._consume_aborted_transactions_up_to(batch.last_offset)
        if self._contains_abort_marker(batch):
            self.aborted_producer_ids.discard(batch.producer_id)
        return bool(self._is_batch_aborted(batch))


def install_record_decoder(consumer: Any) -> None:
    """Make `consumer.poll` return lists of `Record`. Other consumers are not affected."""
    consumer._fetcher.PartitionRecords = _PartitionRecords
