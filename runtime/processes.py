"""Child processes that exit with their parent, and process-wide allocator tuning."""

import ctypes
import gc
import os
import pickle
import platform
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Thread
from typing import Any

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # From malloc.h.


@contextmanager
def run_in_subprocess(
    function: Callable[[], None], niceness: int, **popen_options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run the picklable `function` in a new interpreter, which is killed when the block exits."""
    # -P keeps the working directory off the import path.
    command = ["nice", f"-n{niceness}", sys.executable, "-P", "-m", __name__]
    # In a new process group, Ctrl-C reaches only the parent, which orders the shutdown.
    options = {"stdin": subprocess.PIPE, "process_group": 0, **popen_options}
    with subprocess.Popen(command, bufsize=0, **options) as process:
        try:
            with suppress(BrokenPipeError):
                pickle.dump(function, process.stdin)  # type: ignore[arg-type]
            yield process
        finally:
            process.kill()


def call_on_parent_exit(callback: Callable[[], None]) -> None:
    """Call `callback` in a daemon thread at EOF on standard input, a pipe from the parent."""

    def wait_for_eof() -> None:
        os.read(0, 1)  # The kernel closes the pipe even if the parent receives SIGKILL.
        callback()

    Thread(target=wait_for_eof, daemon=True).start()


def describe_exit_status(status: int) -> str:
    """Format a `Popen.returncode` as a predicate, such as `was killed by SIGKILL`."""
    if status < 0:
        is_named = -status in signal.Signals  # Real-time signals have only numbers.
        return f"was killed by {signal.Signals(-status).name if is_named else f'signal {-status}'}"
    return f"exited with status {status}"


def limit_garbage_collection() -> None:
    """Collect less often: imports and batches create many objects and few reference cycles."""
    gc.set_threshold(20_000)


def _call_glibc(function_name: str, *arguments: int) -> None:
    """Do nothing with another C library."""
    if platform.libc_ver()[0] == "glibc":
        getattr(ctypes.CDLL(None), function_name)(*arguments)


def limit_malloc_arenas() -> None:
    """Make threads that start later share one glibc arena, since each retains its peak size."""
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Reuse large freed blocks, which glibc would unmap and then fault in again page by page."""
    _call_glibc("mallopt", _M_MMAP_MAX, 0)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        _call_glibc("mallopt", _M_MMAP_MAX, 65_536)  # The default.
        # Setting an option ends glibc's adaptive thresholds. These are their upper limits.
        _call_glibc("mallopt", _M_MMAP_THRESHOLD, 2**25)
        _call_glibc("mallopt", _M_TRIM_THRESHOLD, 2**26)
        _call_glibc("malloc_trim", 0)


if __name__ == "__main__":
    limit_garbage_collection()
    target = pickle.load(sys.stdin.buffer)
    call_on_parent_exit(lambda: os._exit(1))
    target()
