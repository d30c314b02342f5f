"""A private folder for one engine's socket and slot files."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from serve_app.engine.hardware.flock import Flock, try_flock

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
        _remove_abandoned(Path(parent))
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock: Flock | None = None
        with suppress(OSError):  # Some file systems have no locks.
            self._lock = try_flock(os.open(self.path, os.O_RDONLY))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if self._lock:
            self._lock.close()


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            info = path.lstat()
            old = info.st_uid == os.getuid() and time.time() - info.st_mtime > _JUST_MADE_S
            if old and (lock := try_flock(os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW))):
                shutil.rmtree(path, ignore_errors=True)
                lock.close()
