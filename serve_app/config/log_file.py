"""A file for another process's output, with a limit on its size. Writing to it never fails."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 16 * 2**20


class LogFile:
    """Begins empty. When it is full, its contents move to NAME.1, in place of the last ones."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)

    def write(self, data: bytes) -> None:
        """What a full disk does not take is lost."""
        with suppress(OSError):
            if os.fstat(self._fd).st_size + len(data) > MOST_BYTES:
                # Not a rename, since several replicas may have the file open.
                with suppress(OSError):
                    shutil.copy(self._path, f"{self._path}.1")
                os.ftruncate(self._fd, 0)
            os.write(self._fd, data[-MOST_BYTES:])

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._fd)
