"""The newest hours that lacked the history for a forecast, which late readings may supply."""

import struct
from typing import Final, Self

from smogcast.domain.serialization import check_format_version
from smogcast.domain.variables import POLLUTANTS

FORMAT_VERSION: Final = 1
_LAYOUT: Final = struct.Struct(f"<B{len(POLLUTANTS)}q")


class DeferredOrigins(dict[int, int]):
    """By pollutant column: the latest origin, if it is due a forecast that was never published."""

    __slots__ = ()

    def to_bytes(self) -> bytes:
        origins = (self.get(column, 0) for column in range(len(POLLUTANTS)))
        return _LAYOUT.pack(FORMAT_VERSION, *origins)

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        check_format_version(stored[0], FORMAT_VERSION)
        origins = enumerate(_LAYOUT.unpack(stored)[1:])
        return cls({column: origin for column, origin in origins if origin})
