"""The backup file: an uncompressed tar file whose last member is a manifest with checksums."""

import hashlib
import io
import os
import shutil
import tarfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Final, cast

import orjson
from pydantic import BaseModel, Field

from smogcast.daemon.delivery.dead_letters import DeadLetter
from smogcast.domain.errors import CorruptStateError
from smogcast.domain.serialization import check_format_version, wrap_decode_errors
from smogcast.runtime.filesystem import open_atomically

FORMAT_VERSION: Final = 1
MANIFEST_NAME: Final = "manifest.json"
ARCHIVE_SECTION: Final = "archive"
MODELS_SECTION: Final = "models"
TOPICS_SECTION: Final = "topics"
CONFIG_SECTION: Final = "config"
_COPY_BYTES: Final = 2**20
_MemberName = Annotated[str, Field(pattern=r"^[a-z]+(/[^/.\x00][^/\x00]*)+$")]
"""A relative path in a section. No component starts with a dot, so it cannot leave the section."""


class ChannelProgress(BaseModel):
    """The state of one delivery stage."""

    topic: str
    offsets: dict[int, int]
    """By partition of the original topic, the first record that was not delivered yet."""
    dead_letters: list[DeadLetter]


class BackupManifest(BaseModel):
    format: int = FORMAT_VERSION
    created_at: int = Field(default_factory=lambda: int(time.time()))
    channels: dict[str, ChannelProgress] = Field(default_factory=dict)
    checksums: dict[_MemberName, str] = Field(default_factory=dict)
    """The SHA-256 of each member."""


def write_backup(directory: Path, manifest: BackupManifest, path: Path) -> None:
    """Pack the files under `directory`. Raises FileExistsError instead of replacing `path`."""
    names = sorted(
        str(file.relative_to(directory)) for file in directory.rglob("*") if file.is_file()
    )
    # `exclusive` needs hard links, which removable and network drives often lack.
    with open_atomically(path) as output:
        os.fchmod(output.fileno(), 0o600)
        with tarfile.open(fileobj=output, mode="w", copybufsize=_COPY_BYTES) as tar:  # type: ignore[call-overload]
            for name in names:
                with (directory / name).open("rb") as file:
                    manifest.checksums[name] = hashlib.file_digest(file, "sha256").hexdigest()
                    size = file.tell()
                    file.seek(0)
                    tar.addfile(_create_header(name, size, manifest), file)
            content = manifest.model_dump_json().encode()
            tar.addfile(_create_header(MANIFEST_NAME, len(content), manifest), io.BytesIO(content))
        if path.exists():
            raise FileExistsError(f"{path} was created during the backup")


def _create_header(name: str, size: int, manifest: BackupManifest) -> tarfile.TarInfo:
    header = tarfile.TarInfo(name)
    header.size, header.mtime, header.mode = size, manifest.created_at, 0o600
    return header


class BackupReader:
    """Every method raises CorruptStateError if the file is damaged."""

    def __init__(self, path: Path, tar: tarfile.TarFile) -> None:
        self._path, self._tar = path, tar
        self._members = {member.name: member for member in tar if member.isfile()}
        with self._open_member(MANIFEST_NAME) as file, wrap_decode_errors(f"the backup {path}"):
            fields = orjson.loads(file.read())
            check_format_version(fields["format"], FORMAT_VERSION)
            self.manifest = BackupManifest.model_validate(fields)

    def verify_members(self) -> None:
        for name in self.manifest.checksums:
            self._verify_member(name)

    def extract_members(self, directory: Path) -> None:
        """Verify each member, and write it durably under `directory`."""
        for name in self.manifest.checksums:
            self._verify_member(name)
            with self._open_member(name) as source, open_atomically(directory / name) as target:
                shutil.copyfileobj(source, target, _COPY_BYTES)

    def _verify_member(self, name: str) -> None:
        with self._open_member(name) as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != self.manifest.checksums[name]:
                raise CorruptStateError(f"{self._path} is damaged: {name} fails its checksum.")

    def _open_member(self, name: str) -> io.BufferedReader:
        if name not in self._members:
            raise CorruptStateError(f"{self._path} is incomplete or not a backup: it lacks {name}.")
        return cast(io.BufferedReader, self._tar.extractfile(self._members[name]))


@contextmanager
def open_backup(path: Path) -> Iterator[BackupReader]:
    """A file that was compressed afterwards, as with gzip, is also accepted."""
    try:
        with tarfile.open(path) as tar:
            yield BackupReader(path, tar)
    except (tarfile.TarError, EOFError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise CorruptStateError(f"{path} is incomplete or not a backup: {reason}.") from None
