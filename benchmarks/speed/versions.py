"""The two versions of smogcast that the benchmarks compare."""

import io
import subprocess
import sys
import tarfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from smogcast.runtime.settings import Settings

RELEASED_COMMIT = "1b05fd9"
SMOGCAST = Path(sys.executable).with_name("smogcast")


class Program(NamedTuple):
    name: str
    command: tuple[str | Path, ...]
    environment: Mapping[str, str] = {}

    def extend(self, *arguments: str | Path, **environment: str) -> Program:
        return Program(self.name, (*self.command, *arguments), {**self.environment, **environment})


CURRENT = Program("current", (SMOGCAST,), {"SMOGCAST_WORKERS": "1"})


@cache
def export_release() -> Path:
    """Extract `RELEASED_COMMIT` into the home directory, and return its root."""
    directory = Settings().home / "release" / "smogcast"
    command = "git", "-C", Path(__file__).parents[2], "archive", RELEASED_COMMIT
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(directory)
    subprocess.run([sys.executable, "-m", "compileall", "-q", directory], check=True)
    return directory


def list_versions() -> tuple[Program, Program]:
    """Return the release and the working tree."""
    command = sys.executable, "-P", "-c", "from smogcast.cli.main import main; main()"
    return Program(RELEASED_COMMIT, command, {"PYTHONPATH": str(export_release().parent)}), CURRENT
