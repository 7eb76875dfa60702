"""The floor: smogcast's Kafka clients and transactions, without state or a model."""

import gc
import os

from smogcast.application.factories import connect_bus
from smogcast.runtime.settings import Settings
from smogcast.streaming.records import Message
from smogcast.streaming.topics import FORECASTER, FORECASTS, READINGS

gc.set_threshold(20_000)
forecast = os.environ["FORECAST"].encode()
subscription = connect_bus(Settings()).subscribe(FORECASTER, READINGS)
while True:
    poll = subscription.poll(1)
    for partition, offset in (poll.assigned or {}).items():
        subscription.seek(partition, offset)
    outputs = [Message(FORECASTS, record.key, forecast) for record in poll.records]
    offsets = {record.partition: record.offset + 1 for record in poll.records}
    subscription.commit(outputs, offsets, [])
