"""Atomic, durable file writes, and advisory file locks."""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Final

TEMPORARY_FILE_TTL_SECONDS: Final = 3600


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def open_atomically(path: Path, *, exclusive: bool = False) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which is synced and becomes `path` unless the block raises.

    If `exclusive`, raise FileExistsError instead of replacing `path`.
    """
    for directory in reversed([parent for parent in path.parents if not parent.exists()]):
        directory.mkdir(exist_ok=True)
        _sync_directory(directory.parent)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (os.link if exclusive else os.replace)(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
    _sync_directory(path.parent)


def write_atomically(path: Path, content: bytes, *, exclusive: bool = False) -> None:
    """Write `content` with `open_atomically`."""
    with open_atomically(path, exclusive=exclusive) as file:
        file.write(content)


def remove_temporary_files(directory: Path) -> None:
    """Recursively delete the temporary files of killed `write_atomically` calls."""
    for path in directory.rglob(".*.draft"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > TEMPORARY_FILE_TTL_SECONDS:
                path.unlink()


def _try_lock(file: IO[str], flags: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, flags)
        return True
    return False


@contextmanager
def acquire_file_lock(
    path: Path, *, blocking: bool = True, timeout_seconds: float | None = None
) -> Iterator[int | None]:
    """Yield the descriptor of an exclusive lock on `path`, or None if it was not acquired.

    The lock is released when every process that inherited the descriptor has closed it or exited.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = fcntl.LOCK_EX | (0 if blocking and timeout_seconds is None else fcntl.LOCK_NB)
    deadline = time.monotonic() + (timeout_seconds or 0)
    with path.open("w") as file:
        while not (is_acquired := _try_lock(file, flags)) and time.monotonic() < deadline:
            time.sleep(0.1)
        yield file.fileno() if is_acquired else None


def is_file_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open() as file:
        return not _try_lock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return False
