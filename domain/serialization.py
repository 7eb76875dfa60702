"""Building blocks of the stored formats, which docs/reference/storage-formats.md specifies."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Final

import numpy as np

from smogcast.domain.arrays import FloatArray, select_columns
from smogcast.domain.errors import CorruptStateError

_LENGTH: Final = struct.Struct("<I")


def check_format_version(version: int, *supported_versions: int) -> None:
    """Raise ValueError unless `version` is supported. Call it inside `wrap_decode_errors`."""
    if version not in supported_versions:
        expected = " or ".join(map(str, supported_versions))
        raise ValueError(f"expected format_version={expected}, got format_version={version}")


@contextmanager
def wrap_decode_errors(description: str) -> Iterator[None]:
    """Convert a decoder's errors to CorruptStateError. The outermost `description` is reported."""
    try:
        yield
    except (ValueError, LookupError, struct.error, CorruptStateError) as error:
        cause = (error.__cause__ or error) if isinstance(error, CorruptStateError) else error
        raise CorruptStateError(
            f"Cannot decode {description}: {cause}. "
            "It is corrupt, or was written by a newer smogcast."
        ) from cause


def join_parts(parts: Iterable[bytes]) -> bytes:
    """Concatenate `parts`, each preceded by its length."""
    return b"".join(_LENGTH.pack(len(part)) + part for part in parts)


def split_parts(stored: bytes) -> Iterator[bytes]:
    """Invert `join_parts`."""
    end = 0
    while end < len(stored):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(stored, end)[0]
        yield stored[start:end]


class MatrixCodec:
    """Stores float32 rows so that they stay readable when the list of columns changes.

    Version 1 implies `v1_column_names`. Version 2, which is written only for other columns, begins
    with the length-prefixed, comma-separated names. The caller stores `format_version`.
    """

    def __init__(self, column_names: tuple[str, ...], v1_column_names: tuple[str, ...]) -> None:
        self.column_names, self._v1_column_names = column_names, v1_column_names
        is_v1 = column_names == v1_column_names
        self.format_version = 1 if is_v1 else 2
        self.column_header = b"" if is_v1 else join_parts([",".join(column_names).encode()])

    def encode(self, values: FloatArray) -> bytes:
        return self.column_header + values.tobytes()

    def decode(self, format_version: int, stored: bytes) -> FloatArray:
        """Return shape (rows, column_names), possibly read-only. An absent column is NaN."""
        check_format_version(format_version, 1, 2)
        names, offset = self._v1_column_names, 0
        if format_version == 2:
            header = next(split_parts(stored), b"")
            names, offset = tuple(header.decode().split(",")), _LENGTH.size + len(header)
        if (size := len(stored) - offset) % (row_size := 4 * len(names)):
            raise ValueError(
                f"format_version={format_version} has rows of {row_size} bytes, got {size} bytes"
            )
        values = np.frombuffer(stored, "<f4", offset=offset).reshape(-1, len(names))
        return select_columns(values, names, self.column_names)
