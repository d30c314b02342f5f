"""A private folder for one engine's socket and slot files."""

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_PREFIX = "drover-engine-"
# A socket's path may have about 100 bytes on macOS and Linux.
_LONGEST_PARENT = 60
_JUST_MADE_S = 60


class Scratch:
    """Locked while in use, so that a later start can remove those whose owner was killed."""

    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        # The engine reads a comma as the start of a second address.
        if len(os.fsencode(parent)) > _LONGEST_PARENT or "," in parent:
            parent = "/tmp"
        _sweep(Path(parent))
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock: int | None = os.open(self.path, os.O_RDONLY)
        with suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def remove(self) -> None:
        if self._lock is not None:
            shutil.rmtree(self.path, ignore_errors=True)
            os.close(self._lock)
            self._lock = None


def _sweep(parent: Path) -> None:
    for path in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                info = os.fstat(lock)
                if info.st_uid == os.getuid() and time.time() - info.st_mtime > _JUST_MADE_S:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)
            finally:
                os.close(lock)
