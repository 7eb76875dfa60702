"""Faults of worker processes. Each leaves at least one worker running."""

import signal
import time
from functools import partial

from smogcast.streaming.topics import ALERTS, BULLETINS

STAGES = ("forecaster", "forecaster", "alerter", "archiver-readings", "archiver-forecasts")
KAFKA_STEPS = ("polled", "applied", "sent", "offsets-sent", "committed", "partly-stored", "stored")
EMBEDDED_STEPS = ("polled", "applied", "stored")
MAX_WORKER_COUNT = 3


class WorkerFaults:
    def __init__(self, deployment, rng):
        self._deployment, self._rng = deployment, rng
        self._has_kafka = deployment.servers.cluster is not None
        self._steps = KAFKA_STEPS if self._has_kafka else EMBEDDED_STEPS
        self.takeover_seconds = []
        """From each SIGKILL until the other workers had served every station."""
        self.shutdown_seconds = []
        """From each SIGTERM until the worker exited."""

    def list_faults(self):
        faults = {f"kill when {step}": partial(self.kill_at_step, step) for step in self._steps}
        faults |= {
            "kill publishing a bulletin": partial(self.kill_area_alerter, BULLETINS),
            "kill publishing an area alert": partial(self.kill_area_alerter, ALERTS),
            "kill at random": self.kill_at_random,
            "freeze": self.freeze_worker,
            "terminate worker": self.terminate_worker,
            "terminate role process": partial(self.signal_role_process, signal.SIGTERM),
            "kill role process": partial(self.signal_role_process, signal.SIGKILL),
        }
        return faults | ({"add worker": self.add_worker} if self._has_kafka else {})

    def suspend_worker(self, step, stage=None):
        """Suspend a random worker at `step`. Return it and the breakpoint's log event."""
        worker = self._rng.choice(self._deployment.workers)
        random_stage = self._rng.choice(STAGES)
        if worker.multiprocess or self._deployment.servers.quick:
            random_stage = "forecaster"
        return worker, self._deployment.suspend_at_step(worker, stage or random_stage, step)

    def replace_worker(self, worker, *, record_takeover=True):
        """Kill `worker` with SIGKILL, then start workers up to a random count."""
        deployment = self._deployment
        deployment.kill_worker(worker)
        assert worker.returncode == -signal.SIGKILL, worker.describe_exit()
        others = deployment.workers
        if record_takeover and others and all(other.has_served() for other in others):
            self.takeover_seconds.append(deployment.wait_for_recovery())
        worker_count = self._rng.choice([1, 2, 2, MAX_WORKER_COUNT]) if self._has_kafka else 1
        while len(deployment.workers) < worker_count:
            deployment.start_worker()

    def kill_at_step(self, step):
        worker, _ = self.suspend_worker(step)
        self.replace_worker(worker)

    def kill_area_alerter(self, topic):
        """Kill the worker at a random step of committing a batch that has outputs for `topic`."""
        deployment, step = self._deployment, self._rng.choice(self._steps[1:])
        for worker in [worker for worker in deployment.workers if worker.multiprocess]:
            deployment.kill_worker(worker)
        workers = deployment.workers[:] or [deployment.start_worker()]
        for worker in workers:  # It is unknown which one serves an area's partition.
            deployment.wait_until_serving(worker)
        for worker in workers:
            worker.send_command("break-on", topic, step)
        deployment.send_hours(20)
        deployment.wait_until(
            lambda: any(worker.is_suspended() for worker in workers),
            f"the area alerter to reach {step} with outputs for {topic}",
        )
        for worker in workers[1:]:  # All are armed, so none may stay.
            deployment.kill_worker(worker)
        self.replace_worker(workers[0])
        return step

    def kill_at_random(self):
        self._deployment.send_hours(10)
        time.sleep(self._rng.uniform(0, 0.3))
        self.replace_worker(self._rng.choice(self._deployment.workers))

    def freeze_worker(self):
        """Resume a suspended worker after another has served its partitions."""
        deployment = self._deployment
        suspended, _ = self.suspend_worker(self._rng.choice(self._steps))
        other = deployment.start_worker() if len(deployment.workers) == 1 else None
        deployment.wait_for_recovery()
        assert suspended.is_suspended()
        suspended.resume()
        deployment.run_for_seconds(1)
        if not self._has_kafka:  # The embedded bus supports one worker.
            deployment.kill_worker(other)

    def add_worker(self):
        if len(self._deployment.workers) == MAX_WORKER_COUNT:
            self.terminate_worker()
        self._deployment.wait_until_serving(self._deployment.start_worker())

    def terminate_worker(self):
        deployment = self._deployment
        worker = self._rng.choice(deployment.workers)
        deployment.wait_until_serving(worker)
        deployment.send_hours(5)
        start_time = time.monotonic()
        worker.terminate()
        assert worker.wait(60) == 0, worker.describe_exit()
        self.shutdown_seconds.append(time.monotonic() - start_time)
        deployment.kill_worker(worker)
        if not deployment.workers:
            deployment.start_worker()

    def signal_role_process(self, signal_number):
        """Signal the child process that runs the alerter and the archivers.

        The daemon must serve those stages again in a new child, or exit with a non-zero status.
        """
        deployment = self._deployment
        worker = self._get_multiprocess_worker()
        deployment.wait_until_serving(worker)
        (role_process,) = worker.children()
        assignment_count = worker.count_assignments()["alerter"]
        deployment.send_hours(5)
        time.sleep(self._rng.uniform(0, 0.2))
        role_process.send_signal(signal_number)

        def is_role_restored():
            if worker not in deployment.workers:
                return deployment.workers[-1].has_served()
            has_new_child = bool(set(worker.children()) - {role_process})
            return has_new_child and worker.count_assignments()["alerter"] > assignment_count

        with deployment.restart_on_failure():
            deployment.wait_until(
                is_role_restored,
                f"the daemon to restart its role process or exit: see {worker.log_path}",
            )
        assert not role_process.is_running()

    def _get_multiprocess_worker(self):
        deployment = self._deployment
        for worker in deployment.workers:
            if worker.multiprocess:
                return worker
        if len(deployment.workers) == (MAX_WORKER_COUNT if self._has_kafka else 1):
            deployment.kill_worker(deployment.workers[0])
        return deployment.start_worker(multiprocess=True)
