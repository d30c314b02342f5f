"""The metadata and tensor table of one GGUF file.

The `gguf` library's reader needs numpy and takes seconds on a large vocabulary. This one skips
long arrays. It reads rather than maps: a page fault on a stalled mount would hold the GIL.
"""

import math
import os
import struct
from collections.abc import Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

MAGIC = b"GGUF"
# For each ggml tensor type: the elements in a block, and the bytes that it takes.
BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210),
    15: (256, 292), 16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18),
    21: (256, 110), 22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4),
    27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66),
    39: (32, 17), 40: (64, 36), 41: (128, 18),
}  # fmt: skip
_NUMBERS = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}  # fmt: skip
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT = 1024  # enough for a value per layer
_LONGEST_STRING = 64 * 2**20
_LARGEST_FILE = 2**43  # 8 TiB; a sparse copy of the header must fit a file system
_MOST_LAYERS = 2**16
_CHUNK = 2**16


class Malformed(Exception):
    """The bytes are not a GGUF header."""


class Truncated(Malformed):
    """The file ends inside its header."""


class TensorInfo(NamedTuple):
    name: str
    offset: int
    """From the start of the tensor data."""
    size: int


@dataclass(frozen=True)
class GgufFile:
    path: Path
    size: int
    metadata: dict[str, Any]
    """Long arrays and arrays of strings keep only their length."""
    tensors: tuple[TensorInfo, ...]
    data_start: int

    @property
    def needed_size(self) -> int:
        return max((self.data_start + t.offset + t.size for t in self.tensors), default=0)


def read_gguf(path: Path, file: BinaryIO, size: int) -> GgufFile:
    """Parse a file that the caller has seen to start with MAGIC."""
    file.seek(0)
    cursor = _Cursor(file, size)
    _, version, tensor_count, key_count = cursor.unpack("4sIQQ")
    if version not in (2, 3):
        order = " (is it big-endian?)" if version > 0xFFFF else ""
        raise Malformed(f"llama.cpp does not read GGUF version {version}{order}")
    if max(tensor_count, key_count) > 2**20:
        raise Malformed("it claims an impossible number of entries")
    metadata = {cursor.string(): cursor.value(*cursor.unpack("I")) for _ in range(key_count)}
    tensors = tuple(cursor.tensor() for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment.bit_count() != 1 or alignment < 0:
        raise Malformed("its alignment is not a power of two")
    if misaligned := next((t for t in tensors if t.offset % alignment), None):
        raise Malformed(f"tensor {misaligned.name!r:.100} is not aligned")
    layers = metadata.get(f"{metadata.get('general.architecture', 'unknown')}.block_count")
    if isinstance(layers, int) and layers > _MOST_LAYERS:
        raise Malformed("it claims an impossible number of layers")
    data_start = -(-file.tell() // alignment) * alignment
    found = GgufFile(path, size, metadata, tensors, data_start)
    if found.needed_size > _LARGEST_FILE:
        raise Malformed("its tensors are impossibly large")
    return found


class _Cursor:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def string(self) -> str:
        (length,) = self.unpack("Q")
        if length > _LONGEST_STRING:
            raise Malformed("it holds an impossibly long string")
        return self._take(length).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._array(*self.unpack("IQ"))
        return self.string() if kind == _STRING else self.unpack(_code(kind))[0]

    def tensor(self) -> TensorInfo:
        name, (rank,) = self.string(), self.unpack("I")
        if not name or rank > 4:
            raise Malformed("its tensor table is garbled")
        *shape, kind, offset = self.unpack(f"{rank}QIQ")
        # The size of a type missing from BLOCKS is unknown, so require only its first byte.
        elements, size = BLOCKS.get(kind, (math.prod(shape) or 1, 1))
        return TensorInfo(name, offset, math.prod(shape) // elements * size)

    def _array(self, kind: int, count: int) -> Sized:
        if count > 2**24:
            raise Malformed("it holds an impossibly long array")
        if kind == _STRING:
            self._skip_strings(count)
        elif count <= _LONGEST_KEPT:
            return self.unpack(f"{count}{_code(kind)}")
        else:
            self._skip(count * struct.calcsize(f"<{_code(kind)}"))
        return range(count)

    def _skip_strings(self, count: int) -> None:
        # In chunks, since a read for each token of a vocabulary would take twice as long.
        length_at = struct.Struct("<Q").unpack_from
        while count:
            wanted = min(_CHUNK, 32 * count)  # A short array must not cost a whole chunk.
            chunk = self._take(8) + self._file.read(wanted)
            at, last = 0, len(chunk) - 8
            while count and at <= last:
                at += length_at(chunk, at)[0] + 8
                count -= 1
            self._skip(at - len(chunk))

    def _skip(self, count: int) -> None:
        if self._file.tell() + count > self._size:
            raise Truncated
        self._file.seek(count, os.SEEK_CUR)

    def _take(self, count: int) -> bytes:
        if len(data := self._file.read(count)) < count:
            raise Truncated
        return data


def _code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise Malformed(f"it holds a value of unknown type {kind}")
    return _NUMBERS[kind]
