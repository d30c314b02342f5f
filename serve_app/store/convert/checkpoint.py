"""Reads safetensors files: the headers are checked first, and tensors are read in blocks."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, TypeAdapter

from serve_app.store.convert.errors import damaged, quoted, unsupported
from serve_app.store.convert.json_files import LFS_POINTER, JsonFields, lfs_pointer

Floats = NDArray[np.float32]

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
}
_HEADER_LIMIT = 100_000_000  # Set by the safetensors format.
_BLOCK_VALUES = 1 << 18


class _HeaderEntry(JsonFields):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place in a safetensors file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def blocks(self, multiple: int = 1) -> Iterator[Floats]:
        """Blocks whose row count is a multiple of `multiple`. An mmap would keep them resident."""
        rows, *rest = self.shape
        width, kind = math.prod(rest), gguf.GGMLQuantizationType[self.dtype]
        step = max(1, _BLOCK_VALUES // (width * multiple)) * multiple
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, rows, step):
                size = min(step, rows - start) * width * FLOAT_TYPES[self.dtype].itemsize
                data = file.read(size)
                if len(data) < size:
                    raise damaged(self.path.name, "was cut off while it was being read")
                yield gguf.dequantize(np.frombuffer(data, np.uint8), kind).reshape(-1, *rest)

    def equals(self, other: "StoredTensor") -> bool:
        alike = (self.dtype, self.shape) == (other.dtype, other.shape)
        return alike and all(map(np.array_equal, self.blocks(), other.blocks()))


def read_table(path: Path) -> dict[str, StoredTensor]:
    """Every tensor in the file by name. Raises if the file is cut off or inconsistent."""
    try:
        header, start, size = _header(path)
    except OSError as error:
        raise damaged(path.name, f"is unreadable ({error.strerror})") from None
    end = start + max((entry.data_offsets[1] for entry in header.values()), default=0)
    if end > size:
        raise damaged(path.name, f"is cut off: it has {size:,} of its {end:,} bytes")
    table, reached = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1].data_offsets):
        first, last = entry.data_offsets
        kind = FLOAT_TYPES.get(entry.dtype)
        if first < reached or (kind and last - first != math.prod(entry.shape) * kind.itemsize):
            raise damaged(path.name, f"gives the wrong extent for {quoted(name)}")
        table[name], reached = StoredTensor(path, start + first, entry.dtype, entry.shape), last
    return table


def read_tables(paths: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        table = read_table(path)
        if twice := tensors.keys() & table.keys():
            raise unsupported(f"two of its files hold {quoted(min(twice))}")
        tensors |= table
    return tensors


def _header(path: Path) -> tuple[dict[str, _HeaderEntry], int, int]:
    size = path.stat().st_size
    with path.open("rb") as file:
        opening = file.read(len(LFS_POINTER))
        if opening == LFS_POINTER.encode():
            raise lfs_pointer(path.name)
        length = int.from_bytes(opening[:8], "little")
        if length > _HEADER_LIMIT:
            raise damaged(path.name, "is not a safetensors file")
        if 8 + length > size:
            raise damaged(path.name, f"is cut off inside its header, at {size:,} bytes")
        file.seek(8)
        content = file.read(length)
    try:
        entries = {**json.loads(content)}
        entries.pop("__metadata__", None)
        return TypeAdapter(dict[str, _HeaderEntry]).validate_python(entries), 8 + length, size
    except (ValueError, TypeError, RecursionError):
        raise damaged(path.name, "is not a safetensors file") from None
