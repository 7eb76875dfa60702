"""`smogcast run`, with breakpoints between the steps of its commit protocol.

Commands are lines on standard input, and replies are JSON log events:

- `break STAGE STEP`: on next reaching that step, log `breakpoint` and suspend with SIGSTOP.
- `break-on TOPIC STEP`: the same, in the area alerter's next batch that publishes to TOPIC.
- `clock`: log `clock`, with this process's Unix time.
"""

import json
import logging
import os
import signal
import sys
import time
from threading import Thread

import numpy as np
from kafka import KafkaProducer

from helpers.forecaster_driver import WindowMeanModel
from smogcast.application import supervisor
from smogcast.cli.main import main
from smogcast.daemon.alerter.area_processor import AreaAlerter
from smogcast.daemon.forecaster.model_reloader import ModelReloader
from smogcast.domain.variables import PM25_COLUMN
from smogcast.streaming.kafka import consumer
from smogcast.streaming.redis_streams.consumer import StreamSubscription
from smogcast.streaming.state.store import RedisStateStore
from smogcast.streaming.worker import Worker

QUICK_SESSION_TIMEOUT_MS = 2000
breakpoints = set()
steps_by_output_topic = {}


def log_event(name, **fields):
    os.write(sys.stderr.fileno(), f"{json.dumps(fields | {'event': name})}\n".encode())


def check_breakpoint(client_id, step):
    """`client_id` is a stage's consumer group, or its producer's transactional id."""
    for stage, armed_step in list(breakpoints):
        if armed_step == step and f".{stage}" in client_id:
            breakpoints.clear()
            log_event("breakpoint", client_id=client_id, step=step)
            os.kill(os.getpid(), signal.SIGSTOP)


def wrap_method(owner, name, get_client_id, before=None, after=None, condition=lambda *_: True):
    """Check the step `before` on entry, if `condition(*arguments)`, and `after` on return."""
    method = getattr(owner, name)

    def call_method(self, *arguments, **options):
        if condition(*arguments):
            check_breakpoint(get_client_id(self), before)
        result = method(self, *arguments, **options)
        check_breakpoint(get_client_id(self), after)
        return result

    setattr(owner, name, call_method)


def install_breakpoints():
    def get_group(subscription):
        return subscription.store.group

    def get_worker_group(worker):
        return get_group(worker._subscription)

    def get_transactional_id(producer):
        return producer.config["transactional_id"]

    wrap_method(Worker, "_process_records", get_worker_group, "polled", condition=bool)
    for subscription in (consumer.KafkaSubscription, StreamSubscription):
        wrap_method(subscription, "commit", get_group, "applied", "stored")
    wrap_method(KafkaProducer, "begin_transaction", get_transactional_id, after="begun")
    wrap_method(
        KafkaProducer, "send_offsets_to_transaction", get_transactional_id, "sent", "offsets-sent"
    )
    wrap_method(KafkaProducer, "commit_transaction", get_transactional_id, after="committed")
    wrap_method(RedisStateStore, "save", lambda store: store.group, after="partly-stored")

    process_batch = AreaAlerter.process_batch

    def arm_on_output(self, *arguments, publish):
        outputs = process_batch(self, *arguments, publish=publish)
        for topic in steps_by_output_topic.keys() & {output.topic for output in outputs}:
            breakpoints.add((self.name, steps_by_output_topic.pop(topic)))
        return outputs

    AreaAlerter.process_batch = arm_on_output


def read_commands():
    for line in sys.stdin:
        match line.split():
            case ["break", stage, step]:
                breakpoints.add((stage, step))
            case ["break-on", topic, step]:
                steps_by_output_topic[topic] = step
            case ["clock"]:
                log_event("clock", time=time.time())
    os._exit(1)  # Standard input closes when the harness exits.


class InputChecksumModel(WindowMeanModel):
    """Needs no Keras. Its output depends on every window, weather and spatial input value."""

    def predict_uncalibrated(self, batch):
        checksum = np.nansum(batch.windows, axis=(1, 2), dtype=float)
        checksum += np.nansum(batch.weather, axis=(1, 2), dtype=float)
        checksum += np.nansum(batch.region, axis=(1, 2), dtype=float)
        level = np.nanmean(batch.windows[:, -6:, PM25_COLUMN], axis=1)
        level = level + (checksum.round(1) + 0.05) % 3
        spread = np.ones((48, 1)) * np.linspace(0.7, 1.3, 7)
        return {"values": np.float32(level[:, None, None] * spread)}


if __name__ == "__main__":
    if os.environ.get("FAULTS_QUICK"):
        consumer.SESSION_TIMEOUT_MS = QUICK_SESSION_TIMEOUT_MS
        ModelReloader.__init__ = lambda self, _: setattr(self, "model", InputChecksumModel())
        ModelReloader.reload_model = lambda _: False
    if not os.environ.get("FAULTS_MULTIPROCESS"):
        supervisor.ISOLATED_ROLES = ()  # One process, so that every stage has breakpoints.
    logging.getLogger("kafka").addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("%(asctime)s %(threadName)s %(name)s: %(message)s"))
    logging.getLogger("kafka.coordinator").setLevel(logging.INFO)
    install_breakpoints()
    Thread(target=read_commands, daemon=True).start()
    sys.argv[1:] = ["run", "--role", "forecaster,alerter,archiver"]
    main()
