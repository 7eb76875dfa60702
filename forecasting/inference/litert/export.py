"""A graph converted for LiteRT. It holds no weights, so all versions of a network share it."""

import io
import json
import zipfile
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from smogcast.domain.arrays import FloatArray
from smogcast.domain.errors import CorruptStateError
from smogcast.forecasting.inference.graph import Shapes

_OVERREAD_BYTES: Final = 128
"""XNNPACK's vector loads can pass the end of a buffer."""


class ModelTemplate(NamedTuple):
    """A LiteRT model for one batch size, whose weight buffers lie after the end of `content`."""

    content: bytes
    weight_indices: NDArray[np.int32]
    """For each value of those buffers, its index in the result of `flatten_weights`."""

    def link_weights(self, flat_weights: FloatArray) -> bytes:
        """Return the complete model."""
        return self.content + flat_weights[self.weight_indices].tobytes() + bytes(_OVERREAD_BYTES)


@dataclass(frozen=True)
class GraphExport:
    input_names: list[str]
    output_names: list[str]
    """Both are in the order of the models' tensors."""
    weight_shapes: Shapes
    templates: dict[int, ModelTemplate]
    """By batch size, in ascending order."""

    def to_bytes(self) -> bytes:
        header = [self.input_names, self.output_names, self.weight_shapes, list(self.templates)]
        arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
        for size, (content, indices) in self.templates.items():
            arrays[f"content/{size}"] = np.frombuffer(content, np.uint8)
            # The differences are nearly constant, and compress a hundredfold.
            arrays[f"index_steps/{size}"] = np.diff(indices, prepend=np.int32(0))
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Raises CorruptStateError if `content` is truncated or fails a checksum."""
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                # Reading a whole member verifies its checksum before NumPy parses it.
                arrays = {
                    name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name)))
                    for name in archive.namelist()
                }
            input_names, output_names, shapes, sizes = json.loads(arrays["header"].tobytes())
            templates = {
                size: ModelTemplate(
                    arrays[f"content/{size}"].tobytes(),
                    arrays[f"index_steps/{size}"].cumsum(dtype=np.int32),
                )
                for size in sizes
            }
        except Exception as error:  # Each decompressor has its own exception type.
            raise CorruptStateError(f"Cannot decode a LiteRT export: {error!r}") from None
        weight_shapes = {name: tuple(shape) for name, shape in shapes.items()}
        return cls(input_names, output_names, weight_shapes, templates)
