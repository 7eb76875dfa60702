"""One `smogcast run` under the harness's control. It runs `instrumented_worker.py`."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil

STAGES = ("forecaster", "alerter", "alerter-areas", "archiver-readings", "archiver-forecasts")
"""On Kafka, an archiver's name ends with the archive's id."""


class WorkerProcess(psutil.Popen):
    """With `multiprocess`, the alerter and archivers run in a child process, as in production.

    Breakpoints exist only in the main process, so by default every stage runs there.
    """

    def __init__(self, environment, log_path, *, multiprocess):
        self.log_path, self.multiprocess = log_path, multiprocess
        command = [sys.executable, "-m", "fault_injection.instrumented_worker"]
        environment = environment | {"FAULTS_MULTIPROCESS": "1" * multiprocess}
        with log_path.open("wb") as log:
            super().__init__(command, 0, env=environment, stdin=subprocess.PIPE, stderr=log)

    def send_command(self, *words):
        self.stdin.write(f"{' '.join(words)}\n".encode())

    def read_log_events(self, name):
        """Return the JSON log events called `name`, oldest first."""
        events = []
        for line in self.log_path.read_text(errors="replace").splitlines():
            if (start := line.find("{")) >= 0 and f'"event": "{name}"' in line:
                with suppress(ValueError):  # The line is still being written.
                    events.append(json.JSONDecoder().raw_decode(line, start)[0])
        return events

    def count_assignments(self):
        """Return how many times each stage has been assigned partitions."""
        return Counter(event["stage"] for event in self.read_log_events("serving"))

    def has_served(self):
        names = self.count_assignments()
        return "alerter" in names and all(
            any(name.startswith(stage) for name in names) for stage in STAGES
        )

    def is_suspended(self):
        return self.status() == psutil.STATUS_STOPPED

    def describe_exit(self):
        log_tail = self.log_path.read_text(errors="replace")[-3000:]
        return f"worker exited with status {self.returncode}; {self.log_path} ends:\n{log_tail}"

    def close(self):
        with suppress(psutil.NoSuchProcess):
            self.kill()
        self.communicate()
