"""Consistent copies of the archive. Files are replaced and never modified, so links suffice."""

from pathlib import Path
from typing import Final

from smogcast.archive.archive import Archive
from smogcast.runtime.filesystem import acquire_file_lock

_FILE_PATTERNS: Final = (
    "*.json", "[!_.]*/*.parquet", "_work/*.json", "_work/*.parquet", "_work/recovered",
    "_work/*/merged.json", "_work/*/*.journal",
)  # fmt: skip


def list_archive_files(directory: Path) -> list[Path]:
    """List an archive's files, without locks, caches and temporary files."""
    paths = (path for pattern in _FILE_PATTERNS for path in directory.glob(pattern))
    return [path for path in paths if not path.name.startswith(".")]


def link_snapshot(archive: Archive, directory: Path) -> Archive:
    """Return a copy of `archive` in `directory`, which must be on the same file system."""
    with acquire_file_lock(archive.lock_path):
        for path in list_archive_files(archive.directory):
            link = directory / path.relative_to(archive.directory)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(path)
    return Archive(directory)
