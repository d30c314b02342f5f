"""The folder in which an RPC server keeps the tensors that it was sent.

llama.cpp writes each in place, believes whatever it finds, and never removes one. So a folder has
one user at a time, and a file counts only if the load that wrote it came to its end.
"""

import fcntl
import itertools
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from serve_app.config.home import drover_home
from serve_app.config.records import read_record
from serve_app.engine.build.records import write_record

_KEEP_FREE = 2**30
_KEEP_S = 30 * 86400


class TensorCache:
    def __init__(self, name: str, expected: int) -> None:
        """Take a folder that has room for `expected` bytes, or raise OSError."""
        root = drover_home() / "tensors"
        for number in itertools.count():
            self.path = root / f"{name}-{number}"
            self.path.mkdir(parents=True, exist_ok=True)
            if (lock := _try_lock(self.path)) is not None:
                self._lock = lock
                break
        try:
            os.utime(self.path)
            whole = (read_record(self.path / "whole.json") or {}).get("sizes", {})
            for file, size in self._sizes().items():
                if whole.get(file) != size:
                    (self.path / "rpc" / file).unlink()
            # A removed file's name must not vouch for the next attempt to write it.
            self.confirm()
            _make_room(root, max(0, expected - sum(self._sizes().values())))
        except OSError:
            self.release()
            raise

    def confirm(self) -> None:
        """Every file is whole, unless the disk ran out."""
        whole = self._sizes() if shutil.disk_usage(self.path).free > _KEEP_FREE // 2 else {}
        write_record(self.path / "whole.json", {"sizes": whole})

    def release(self) -> None:
        with suppress(OSError):
            os.utime(self.path)
        os.close(self._lock)

    def _sizes(self) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in self.path.glob("rpc/*")}


def _make_room(root: Path, wanted: int) -> None:
    """Remove unused folders, oldest first: the stale ones, and more while space is short."""

    def short() -> bool:
        return shutil.disk_usage(root).free < wanted + _KEEP_FREE

    for used, folder in sorted((folder.stat().st_mtime, folder) for folder in root.glob("*/")):
        if (short() or time.time() - used > _KEEP_S) and (lock := _try_lock(folder)) is not None:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)
    if short():
        raise OSError(f"{root} has no room for {wanted / 2**30:.1f} GiB more")


def _try_lock(folder: Path) -> int | None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor
