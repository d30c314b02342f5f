"""The folder in which an RPC server keeps the tensors that it was sent.

llama.cpp writes these files in place, reads them unchecked, and never removes them. So a folder has
one user at a time, and a file is kept only if the load that wrote it finished.
"""

import itertools
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from serve_app.config.home import drover_home
from serve_app.config.records import read_record
from serve_app.engine.build.records import write_record
from serve_app.engine.hardware.flock import try_flock

_KEEP_FREE = 2**30
_KEEP_S = 30 * 86400


class TensorCache:
    def __init__(self, name: str, expected: int) -> None:
        """Lock a folder that has disk space for `expected` bytes, or raise OSError."""
        root = drover_home() / "tensors"
        for number in itertools.count():
            self.path = root / f"{name}-{number}"
            self.path.mkdir(parents=True, exist_ok=True)
            if lock := try_flock(os.open(self.path, os.O_RDONLY)):
                self._lock = lock
                break
        try:
            os.utime(self.path)
            whole = (read_record(self.path / "whole.json") or {}).get("sizes", {})
            for file, size in self._sizes().items():
                if whole.get(file) != size:
                    (self.path / "rpc" / file).unlink()
            # Take the removed files off the list, or a new partial copy could pass as whole.
            self.confirm()
            _free_space(root, max(0, expected - sum(self._sizes().values())))
        except OSError:
            self.release()
            raise

    def confirm(self) -> None:
        """Record that the files are whole, unless the disk is so full that they may not be."""
        whole = self._sizes() if shutil.disk_usage(self.path).free > _KEEP_FREE // 2 else {}
        write_record(self.path / "whole.json", {"sizes": whole})

    def release(self) -> None:
        with suppress(OSError):
            os.utime(self.path)
        self._lock.close()

    def _sizes(self) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in self.path.glob("rpc/*")}


def _free_space(root: Path, wanted: int) -> None:
    """Remove unused folders, oldest first: the stale ones, and more while space is short."""

    def short() -> bool:
        return shutil.disk_usage(root).free < wanted + _KEEP_FREE

    for used, folder in sorted((folder.stat().st_mtime, folder) for folder in root.glob("*/")):
        stale = time.time() - used > _KEEP_S
        if (stale or short()) and (lock := try_flock(os.open(folder, os.O_RDONLY))):
            shutil.rmtree(folder, ignore_errors=True)
            lock.close()
    if short():
        raise OSError(f"{root} has no room for {wanted / 2**30:.1f} GiB more")
