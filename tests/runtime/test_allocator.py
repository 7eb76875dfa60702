"""The options of glibc's malloc."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, sys, threading
from smogcast.application.supervisor import run_roles
from smogcast.application.roles import ROLES
from smogcast.runtime.settings import Settings
allocate = lambda: bytearray(10_000)
ROLES["forecaster"] = lambda settings, stop: [allocate]
if sys.argv[1] == "role":
    run_roles(["forecaster"], Settings(), threading.Event())
(thread := threading.Thread(target=allocate)).start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Arenas are specific to glibc.")
@pytest.mark.parametrize(("mode", "expected_count"), [("role", 1), ("control", 2)])
def test_forecaster_role_limits_threads_to_one_arena(mode, expected_count):
    process = subprocess.run([sys.executable, "-c", PROGRAM, mode], capture_output=True, check=True)
    assert process.stderr.count(b"Arena ") == expected_count


RETENTION_PROGRAM = """
import psutil
from smogcast.runtime.processes import retain_freed_memory
get_rss_mib = lambda: psutil.Process().memory_info().rss // 2**20
initial = get_rss_mib()
with retain_freed_memory():
    block = b"x" * 2**27
    del block
    print(get_rss_mib() - initial)
print(get_rss_mib() - initial)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The options are specific to glibc.")
def test_retain_freed_memory_releases_memory_on_exit():
    output = subprocess.check_output([sys.executable, "-c", RETENTION_PROGRAM])
    retained_mib, remaining_mib = map(int, output.split())
    assert retained_mib > 120
    assert remaining_mib < 8
