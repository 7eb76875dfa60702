"""Batches whose inference is still running when the next one is applied."""

import threading
import time

from helpers.fake_bus import SINGLE_PARTITION_BUS
from helpers.forecaster_driver import WindowMeanModel
from helpers.synthetic_data import create_reading_messages, generate_readings
from smogcast.daemon.forecaster import inference_queue
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.domain.stations import StationRegistry
from smogcast.streaming.records import Record


class SlowModel(WindowMeanModel):
    def __init__(self):
        super().__init__()
        self.threads = []

    def predict_unchecked(self, batch, timezones):
        time.sleep(0.01)
        self.threads.append(threading.current_thread())
        return super().predict_unchecked(batch, timezones)


def create_records():
    messages = create_reading_messages(generate_readings(["a", "b"], hour_count=40))
    return [Record(0, i, 0, message.key, message.value) for i, message in enumerate(messages)]


def process_as_one_batch(records):
    stage = Forecaster([SlowModel()], StationRegistry())
    states = {0: stage.restore_state({})}
    return stage.process_batch(records, states, SINGLE_PARTITION_BUS, publish=True)


def test_started_batches_give_outputs_of_one_batch():
    expected = process_as_one_batch(records := create_records())
    stage = Forecaster([SlowModel()], StationRegistry())
    states = {0: stage.restore_state({})}
    collectors = [stage.start_batch([record], states, SINGLE_PARTITION_BUS) for record in records]
    assert [message for collect in collectors for message in collect()] == expected
    assert len(expected) == 2 * (40 - 23)


def test_disabling_threads_while_tasks_run_keeps_outputs(monkeypatch):
    monkeypatch.setattr(inference_queue, "_is_inline", threading.Event())
    expected = process_as_one_batch(records := create_records())
    stage = Forecaster([model := SlowModel()], StationRegistry())
    states, collectors = {0: stage.restore_state({})}, []
    for record in records:
        if record is records[-10]:
            inference_queue.disable_inference_threads()
        collectors.append(stage.start_batch([record], states, SINGLE_PARTITION_BUS))
    assert [message for collect in collectors for message in collect()] == expected
    assert model.threads.count(threading.current_thread()) == 10
