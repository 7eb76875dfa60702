"""Finds a graph's export: bundled with smogcast, in the cache directory, or made in a child."""

import hashlib
import inspect
import os
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Final

import structlog

from smogcast.domain.errors import BackendError, CorruptStateError
from smogcast.domain.serialization import join_parts, split_parts
from smogcast.forecasting.inference.graph import GraphDefinition
from smogcast.forecasting.inference.litert.export import GraphExport
from smogcast.runtime.filesystem import acquire_file_lock, write_atomically
from smogcast.runtime.processes import describe_exit_status, run_in_subprocess

log = structlog.get_logger()
EXPORT_TIMEOUT_SECONDS: Final = 600
MAX_ERROR_LENGTH: Final = 1000
BUNDLE_DIRECTORY: Final = Path(__file__).resolve().parents[1] / "exports"
"""Resolved, because an editable install links each file, and a rebuild must reach the source."""
_SHARED_SOURCES: Final = (
    "tensors.py",
    "networks/base.py",
    "inference/litert/converter.py",
    "inference/litert/export.py",
    "inference/litert/template.py",
)


def compute_export_name(definition: GraphDefinition) -> str:
    """Return a file name that changes with `definition`'s fields and with its source code."""
    package_directory = Path(__file__).parents[2]
    paths = sorted(Path(inspect.getfile(type(definition))).parent.glob("*.py"))
    digest = hashlib.sha256(repr(definition).encode())
    for path in [*paths, *(package_directory / name for name in _SHARED_SOURCES)]:
        digest.update(path.read_bytes())
    return f"{definition.name}-{digest.hexdigest()[:16]}.npz"


@cache
def load_export(definition: GraphDefinition) -> GraphExport:
    """Return the export, converting the graph if no valid one is stored. Raises BackendError."""
    name = compute_export_name(definition)
    if export := _read_export(BUNDLE_DIRECTORY / name):
        return export
    from smogcast.runtime.settings import load_settings  # Slow to import.

    path = load_settings().cache / "litert" / name
    with ExitStack() as stack:
        # The lock only saves duplicate work, and a read-only directory does not admit one.
        with suppress(OSError):
            lock_path = path.with_suffix(".lock")
            stack.enter_context(
                acquire_file_lock(lock_path, timeout_seconds=EXPORT_TIMEOUT_SECONDS)
            )
        if export := _read_export(path):
            return export
        log.info("converting a graph for LiteRT", graph=definition.name, path=str(path))
        (content,) = convert_in_subprocess([definition])
        try:
            write_atomically(path, content)
        except OSError as error:
            log.warning("cannot cache a LiteRT export", path=str(path), reason=str(error))
    return GraphExport.from_bytes(content)


def _read_export(path: Path) -> GraphExport | None:
    try:
        return GraphExport.from_bytes(path.read_bytes())
    except CorruptStateError as error:
        log.warning("ignored a damaged LiteRT export", path=str(path), reason=str(error))
    except OSError:
        pass
    return None


def convert_in_subprocess(definitions: Sequence[GraphDefinition]) -> list[bytes]:
    """Return each graph's serialized export. Needs no writable directory. Raises BackendError."""
    environment = os.environ | {"KERAS_BACKEND": "tensorflow", "CUDA_VISIBLE_DEVICES": ""}
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with run_in_subprocess(partial(_write_exports, definitions), 0, **options) as process:
        # `communicate` would close standard input, which makes the child exit.
        parent_pipe, process.stdin = process.stdin, None
        try:
            output, messages = process.communicate(timeout=EXPORT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise BackendError(
                f"The conversion for LiteRT exceeded its timeout of {EXPORT_TIMEOUT_SECONDS} s."
            ) from None
        finally:
            process.stdin = parent_pipe
    if process.returncode:
        last_line = messages.decode(errors="replace").strip().rpartition("\n")[2]
        raise BackendError(
            f"Cannot convert {', '.join(definition.name for definition in definitions)} for "
            f"LiteRT: the child process {describe_exit_status(process.returncode)}. {last_line}"
        )
    return list(split_parts(output))


def _write_exports(definitions: Sequence[GraphDefinition]) -> None:
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)  # Whatever TensorFlow prints must not enter the result.
        try:
            from smogcast.forecasting.inference.litert.converter import convert_graph

            contents = [convert_graph(definition).to_bytes() for definition in definitions]
        except Exception as error:  # The parent reports the last line of standard error.
            sys.exit(textwrap.shorten(f"{type(error).__name__}: {error}", MAX_ERROR_LENGTH))
        output.write(join_parts(contents))
