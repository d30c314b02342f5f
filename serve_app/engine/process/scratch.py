"""A private folder for one engine's socket and slot files."""

import logging
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from serve_app.config.temp_folder import is_full, is_no_space, no_room, temp_folder, writing_temp
from serve_app.engine.hardware.flock import Flock, try_flock
from serve_app.errors import EngineError

logger = logging.getLogger("drover.engine")

_PREFIX = "drover-engine-"
# A socket's path may have about 100 bytes on macOS and Linux.
_LONGEST_PARENT = 60
_JUST_MADE_S = 60
_SPARE_PARENTS = ("/tmp", "/var/tmp", "/dev/shm")
_WHAT = "the engine's files"


class Scratch:
    """Locked while in use, so that a later start can remove those whose owner was killed."""

    def __init__(self) -> None:
        self.path = _make_folder()
        self._lock: Flock | None = None
        with suppress(OSError):  # Some file systems have no locks.
            self._lock = try_flock(os.open(self.path, os.O_RDONLY))

    def write(self, name: str, text: str) -> None:
        with writing_temp(_WHAT, EngineError, self.path.parent):
            (self.path / name).write_text(text, encoding="utf-8")

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if self._lock:
            self._lock.close()


def _make_folder() -> Path:
    """In the temporary folder or, so that an engine can start while that is full, in a spare."""
    usual = temp_folder()
    # The engine reads a comma as the start of a second address.
    if len(os.fsencode(usual)) > _LONGEST_PARENT or "," in str(usual):
        usual = Path("/tmp")
    _remove_abandoned(usual)
    try:
        if not is_full(usual):
            return _make_in(usual)
    except OSError as error:
        if not is_no_space(error):  # A quota, or a lack of inodes, shows only here.
            raise
    for spare in map(Path, _SPARE_PARENTS):
        with suppress(OSError):
            _remove_abandoned(spare)
            if spare != usual and not is_full(spare):
                made = _make_in(spare)
                logger.warning("%s. This engine uses %s instead", no_room(_WHAT, usual), spare)
                return made
    # A folder and a socket take no bytes on some file systems.
    with writing_temp(_WHAT, EngineError, usual):
        return _make_in(usual)


def _make_in(parent: Path) -> Path:
    return Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))


def _remove_abandoned(parent: Path) -> None:
    for path in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            info = path.lstat()
            old = info.st_uid == os.getuid() and time.time() - info.st_mtime > _JUST_MADE_S
            if old and (lock := try_flock(os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW))):
                shutil.rmtree(path, ignore_errors=True)
                lock.close()
