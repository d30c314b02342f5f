"""Saved prompt caches as files in a folder that many replicas share. Everything here blocks.

`KEY.kv` is a header and the engine's slot file. `KEY.ref` says which entry holds that prefix of
a prompt. Files are renamed into place and never changed, so nothing needs a lock.
"""

import json
import os
import struct
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

FORMAT = 1
_MAGIC = b"DROVERKV"
_HEADER = struct.Struct("<8sIQI")  # magic, format, size, CRC-32
_BLOCK = 2**20
_SMALLEST_FILE = 4096
_ABANDONED_S = 3600


@dataclass(frozen=True, slots=True)
class CacheHit:
    key: str
    entry: str
    tokens: int
    """How many of the entry's tokens that key covers."""
    size: int


class KvFiles:
    def __init__(self, folder: Path, max_size: int, max_age_s: float) -> None:
        # The folder is private to its owner, so each user of a shared mount gets their own.
        self.folder = folder / f"drover-kv-{FORMAT}-{os.getuid()}"
        self._max_size = max_size
        self._max_age_s = max_age_s

    def find(self, keys: Sequence[str]) -> CacheHit | None:
        """The entry for the first of these keys that has one."""
        for key in keys:
            with suppress(OSError, ValueError, LookupError, TypeError):
                ref = json.loads(self._ref(key).read_bytes())
                if ref["format"] != FORMAT or not str(ref["entry"]).isalnum():
                    continue
                info = self._entry(ref["entry"]).stat()
                if time.time() - info.st_mtime < self._max_age_s:
                    return CacheHit(key, ref["entry"], int(ref["tokens"]), info.st_size)
        return None

    def read(self, hit: CacheHit, target: Path) -> bool:
        """Fill `target` with the slot file. A damaged entry is removed instead."""
        # `target` must exist already, so a read that its caller gave up on leaves no file behind.
        with self._entry(hit.entry).open("rb") as source, target.open("r+b") as copy:
            header = source.read(_HEADER.size)
            intact = header == _copy(source, copy)
        if not intact:
            self.remove(hit.entry)
            return False
        with suppress(OSError):  # a read-only folder still serves
            os.utime(self._entry(hit.entry))
            os.utime(self._ref(hit.key))
        return True

    def write(self, source: BinaryIO, prefix_tokens: Mapping[str, int], min_tokens: int) -> None:
        """Store a slot file under its prompt's prefixes, of which the whole prompt is the last."""
        if os.fstat(source.fileno()).st_size > self._max_size:
            return
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        keys = [k for k, n in prefix_tokens.items() if n >= min_tokens] or list(prefix_tokens)[-1:]
        entry = keys[-1]
        with self._replacing(self._entry(entry)) as file:
            file.seek(_HEADER.size)
            header = _copy(source, file)
            file.seek(0)
            file.write(header)
        # The new entry contains the earlier turns of its conversation, so theirs can go.
        superseded = [key for key in keys[-17:-1] if self._entry(key).exists()]
        # Index a few late prefixes for follow-ups and edits, and the first for other chats.
        sampled = [keys[-back] for back in (1, 2, 3, 5, 9, 17, 33) if back <= len(keys)]
        for key in {keys[0], *sampled, *superseded}:
            with self._replacing(self._ref(key)) as file:
                ref = {"format": FORMAT, "entry": entry, "tokens": prefix_tokens[key]}
                file.write(json.dumps(ref).encode())
        for key in superseded:
            self.remove(key)
        self.prune()

    def remove(self, entry: str) -> None:
        self._entry(entry).unlink(missing_ok=True)

    def prune(self) -> None:
        """Remove what is too old, then the least recently used beyond the size cap."""
        files = []
        for path in self.folder.glob("*"):
            with suppress(OSError):
                info = path.stat()
                files.append((info.st_mtime, max(info.st_size, _SMALLEST_FILE), path))
        kept = 0
        for used, size, path in sorted(files, reverse=True):
            age = time.time() - used
            if path.suffix == ".part":
                remove = age > _ABANDONED_S
            else:
                kept += size
                remove = age > self._max_age_s or kept > self._max_size
            if remove:
                path.unlink(missing_ok=True)

    def _entry(self, key: str) -> Path:
        return self.folder / f"{key}.kv"

    def _ref(self, key: str) -> Path:
        return self.folder / f"{key}.ref"

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[BinaryIO]:
        descriptor, name = tempfile.mkstemp(suffix=".part", dir=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)


def _copy(source: BinaryIO, target: BinaryIO) -> bytes:
    """Copy the rest of a file, and return the header that describes it."""
    size = crc = 0
    while block := source.read(_BLOCK):
        target.write(block)
        size += len(block)
        crc = zlib.crc32(block, crc)
    return _HEADER.pack(_MAGIC, FORMAT, size, crc)
