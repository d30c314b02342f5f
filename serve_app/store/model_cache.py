"""A cache of models. Each is published by one rename, and is locked while a process uses it."""

import fcntl
import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from serve_app.config.home import drover_home
from serve_app.store import disk
from serve_app.store.lease import lease

MANIFEST = "drover-model.json"


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:16]


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    source: str
    """Where it came from, for display. It holds no credentials."""
    created: float
    sizes: dict[str, int]
    """By file name, the model's first shard first."""
    facts: dict[str, Any]
    """What lookups match on, such as the source's version."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        record = disk.read_record(folder / MANIFEST) or {}
        try:
            sizes = {str(name): int(size) for name, size in record["files"].items()}
            created, facts = float(record["created"]), dict(record["facts"])
            return cls(folder, str(record["source"]), created, sizes, facts) if sizes else None
        except (KeyError, TypeError, ValueError, AttributeError):
            return None

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self.sizes]

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def is_complete(self) -> bool:
        try:
            return all(file.stat().st_size == self.sizes[file.name] for file in self.files)
        except OSError:
            return False

    def last_used(self) -> float:
        """An estimate from file times, since a cache hit on shared storage writes nothing."""
        times = [self.created]
        with suppress(OSError):
            times.append((self.folder / MANIFEST).stat().st_mtime)
            times.append(self.files[0].stat().st_atime)
        return max(times)

    def lock(self, locks: ExitStack) -> bool:
        """Mark it as in use until `locks` closes or the process dies. False if it has gone.

        The mark is a shared flock on a read-only descriptor: it writes nothing and keeps no other
        reader waiting.
        """
        try:
            descriptor = os.open(self.folder / MANIFEST, os.O_RDONLY)
        except OSError:
            return False
        locks.callback(os.close, descriptor)
        for _ in range(20):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.05)  # Another process is listing or removing it, which is brief.
            except OSError:
                break  # Models must still load from a mount that has no locks.
        return self.is_complete()

    def in_use(self) -> bool:
        try:
            with self._exclusive() as free:
                return not free
        except OSError:
            return False

    def remove(self) -> bool:
        """False if it is in use, or not this user's to remove."""
        try:
            with self._exclusive() as free:
                if not free:
                    return False
                trash = disk.move_to_trash(self.folder)
        except OSError:
            return False
        shutil.rmtree(trash, ignore_errors=True)  # only now: NFS keeps a file while it is open
        return True

    @contextmanager
    def _exclusive(self) -> Iterator[bool]:
        manifest = self.folder / MANIFEST
        # NFS grants an exclusive lock only on a file that is open for writing.
        with manifest.open("r+b" if os.access(manifest, os.W_OK) else "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:  # It is in use, or the mount has no locks to tell by.
                yield False
            else:
                yield True


@dataclass(frozen=True)
class ModelCache:
    root: Path
    folder: Path
    setting: str
    """The variable or config key that sets `root`, for error messages."""

    @classmethod
    def in_drover_home(cls, name: str) -> Self:
        return cls(drover_home(), drover_home() / "models" / name, "DROVER_HOME")

    @property
    def work(self) -> Path:
        return self.folder / ".work"

    def entries(self, source_key: str = "") -> list[CacheEntry]:
        """Newest first. All the versions of one source share a `source_key`."""
        visible = (f for f in disk.children(self.folder) if not f.name.startswith("."))
        folders = [folder for folder in visible if source_key in folder.name]
        return sorted(filter(None, map(CacheEntry.read, folders)), key=lambda entry: -entry.created)

    def acquire(self, source_key: str, locks: ExitStack, **facts: object) -> CacheEntry | None:
        """Lock and return the newest complete entry that has these facts."""
        for entry in self.entries(source_key):
            fits = all(entry.facts.get(key) == value for key, value in facts.items())
            if fits and entry.is_complete() and entry.lock(locks):
                return entry
        return None

    @contextmanager
    def building(self, key: str, waiting: Callable[[str], None]) -> Iterator[Path]:
        """A scratch folder, once nobody else is building under this key."""
        with (
            disk.writing(self.root, self.setting),
            lease(disk.make_folder(self.root, self.work), key, waiting) as scratch,
        ):
            yield scratch

    def publish(
        self, files: Sequence[Path], source_key: str, source: str, locks: ExitStack, **facts: object
    ) -> CacheEntry:
        """Move the scratch folder that holds these files into the cache, already locked."""
        scratch, sizes = files[0].parent, {file.name: file.stat().st_size for file in files}
        for file in files:
            disk.sync_and_chmod(file)
        record = {"source": source, "created": time.time(), "files": sizes, "facts": facts}
        disk.write_record(scratch / MANIFEST, record)
        CacheEntry(scratch, source, 0, sizes, facts).lock(locks)
        name = re.sub(r"[^\w.-]+", "-", files[0].stem, flags=re.ASCII).lstrip(".")[:60]
        folder = scratch.rename(self.folder / f"{name}-{source_key}-{uuid.uuid4().hex[:6]}")
        for other in self.entries(source_key):
            if not other.is_complete():
                other.remove()
        return CacheEntry(folder, source, time.time(), sizes, facts)
