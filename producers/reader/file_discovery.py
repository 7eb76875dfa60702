"""Expands paths, directories and archives into the contents of data files."""

import gzip
import io
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Final, NamedTuple

import pandas as pd
import pyarrow as pa

from smogcast.domain.errors import InputFileError, SmogcastError
from smogcast.producers.reader import limits

WORKBOOK_SUFFIXES: Final = (".xlsx", ".xlsm", ".xls", ".ods")
JSON_SUFFIXES: Final = (".json", ".jsonl", ".ndjson")
SUFFIXES: Final = (".csv", ".tsv", ".dat", ".parquet", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, ".zip")
MAX_ZIP_DEPTH: Final = 2
_CORRUPTION_ERRORS: Final = (ValueError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError)


class InputFile(NamedTuple):
    name: str
    suffix: str
    content: bytes
    is_explicit: bool = True
    """False for a file found in a directory or archive, which is skipped if it has no header."""
    compressed_size: int = 0
    """The bytes that it occupies in a gzip or zip file."""

    @property
    def stored_size(self) -> int:
        """The size to which the limits are proportional."""
        return self.compressed_size or len(self.content)

    @classmethod
    def from_dataframe(cls, name: str, table: pd.DataFrame) -> InputFile:
        """Serialize `table` to Parquet in memory. A named or datetime index becomes a column."""
        is_unnamed_time = isinstance(table.index, pd.DatetimeIndex) and table.index.name is None
        if is_unnamed_time and "time" not in table:
            table = table.rename_axis("time")
        levels = [level for level in table.index.names if level is not None and level not in table]
        table = table.reset_index(levels).rename(columns=str)
        # A column that mixes numbers and text has no Parquet type.
        mixed_types = dict.fromkeys(table.columns[table.dtypes == "object"], "string")
        try:
            content = table.astype(mixed_types).to_parquet(index=False)
        except (pa.ArrowException, ValueError) as error:
            raise InputFileError(f"The {name} cannot be read: {error}") from None
        # The table is in memory already, however well it compresses.
        return cls(name, ".parquet", content, True, len(content) + int(table.memory_usage().sum()))


@contextmanager
def wrap_file_errors(name: str | Path) -> Iterator[None]:
    """Re-raise I/O, corruption and parsing errors as InputFileError, prefixed with `name`."""
    try:
        yield
    except MemoryError:
        raise InputFileError(f"{name}: there is not enough memory to read it; split it") from None
    except OSError as error:
        raise InputFileError(f"{name}: {error.strerror or error}") from None
    except (SmogcastError, *_CORRUPTION_ERRORS) as error:
        raise InputFileError(f"{name}: {str(error).strip()}") from None


def load_input_files(paths: Sequence[Path | InputFile]) -> Iterator[InputFile]:
    """Yield the decompressed files. Directories and zip archives are read in sorted order."""
    for path in paths:
        if isinstance(path, InputFile):
            yield path
            continue
        files = [path]
        if path.is_dir():
            candidates = (file for file in path.rglob("*") if _is_data_file(file.relative_to(path)))
            if not (files := sorted(filter(Path.is_file, candidates))):
                raise InputFileError(f"{path} contains no {', '.join(SUFFIXES)} files.")
        for file in files:
            with wrap_file_errors(file):
                limits.validate_expanded_size(size := file.stat().st_size, size)
                content = file.read_bytes()
                stored = InputFile(str(file), _get_suffix(file.name), content, file is path)
                yield from _Decompressor(len(content)).decompress_file(stored)


def _get_suffix(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def _is_data_file(relative_path: PurePath) -> bool:
    is_hidden = any(name.startswith((".", "~$", "__MACOSX")) for name in relative_path.parts)
    return not is_hidden and _get_suffix(relative_path.name) in SUFFIXES


class _Decompressor:
    """Expands one file on disk. Its members, at every depth, share one size limit."""

    def __init__(self, stored_size: int) -> None:
        self._stored_size, self._expanded_size = stored_size, 0

    def decompress_file(self, file: InputFile, depth: int = 0) -> Iterator[InputFile]:
        if file.name.lower().endswith(".gz"):
            with gzip.open(io.BytesIO(file.content)) as gzip_stream:
                content = self._read_stream(gzip_stream)
            file = file._replace(content=content, compressed_size=file.stored_size)
        if file.suffix != ".zip":
            yield file
            return
        if depth == MAX_ZIP_DEPTH:
            raise InputFileError(f"zip archives are nested more than {MAX_ZIP_DEPTH} levels deep")
        with zipfile.ZipFile(io.BytesIO(file.content)) as archive:
            names = sorted(name for name in archive.namelist() if not name.endswith("/"))
            names = [name for name in names if _is_data_file(PurePath(name))] or names
            is_explicit = file.is_explicit and len(names) == 1
            for name in names:
                member = archive.getinfo(name)
                self._validate_size(member.file_size)
                with archive.open(member) as stream:
                    content = self._read_stream(stream)
                size = min(member.compress_size, file.stored_size)
                path = f"{file.name}/{name}"
                member_file = InputFile(path, _get_suffix(name), content, is_explicit, size)
                yield from self.decompress_file(member_file, depth + 1)

    def _read_stream(self, stream: io.Reader[bytes]) -> bytes:
        buffer = io.BytesIO()
        while block := stream.read(limits.MIB):
            self._validate_size(buffer.tell() + len(block))
            buffer.write(block)
        self._expanded_size += buffer.tell()
        return buffer.getvalue()

    def _validate_size(self, size: int) -> None:
        limits.validate_expanded_size(size, self._stored_size)
        # An archive of many files may exceed the limit for one, because they are read in turn.
        if self._expanded_size + size > limits.MAX_EXPANSION_RATIO * self._stored_size:
            limits.validate_expanded_size(self._expanded_size + size, self._stored_size)
