"""The output file, which is also the record of what is done. One run holds it at a time."""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from serve_app.batch.results import VERSION, ResultLine, is_torn, read_result
from serve_app.errors import ConfigError, DroverError

_LONGEST_LINE = 2**30


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._end = 0
        try:
            if path.exists() and not path.is_file():
                raise ConfigError(f"{path} is not a regular file, which resuming needs")
            self._real = path.resolve()
            self._real.parent.mkdir(parents=True, exist_ok=True)
            self._created = not self._real.exists()
            self._fd = self._lock(self._real)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._created and not os.fstat(self._fd).st_size and _is_at(self._fd, self._real):
                self._real.unlink()
        os.close(self._fd)

    def _lock(self, path: Path) -> int:
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            with contextlib.ExitStack() as undo:
                undo.callback(os.close, fd)
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise DroverError(
                        f"another `drover batch` is writing {self.path}; wait for it or stop it"
                    ) from None
                # The run that last had the lock may have replaced or removed the file.
                if _is_at(fd, path):
                    undo.pop_all()
                    return fd

    def read(self) -> Iterator[tuple[int, ResultLine, bytes]]:
        """Each result, its line's number and its bytes. Changes nothing."""
        self._end, first = 0, True
        # As Latin-1 text, every byte is kept and a line may also end at a lone CR.
        with (
            self._failing("read"),
            open(self._fd, encoding="latin-1", newline="", closefd=False) as file,
        ):
            file.seek(0)
            for number, text in enumerate(_lines(file), 1):
                line = text.encode("latin-1")
                if result := read_result(line):
                    if result.version > VERSION:
                        raise ConfigError(f"a later release of Drover wrote {self.path}; use that")
                    first = False
                    yield number, result, line
                elif is_torn(line, first=first):
                    return
                elif line.strip():
                    raise self._foreign(number, first)
                self._end += len(line)

    def _foreign(self, number: int, first: bool) -> ConfigError:
        if first:
            return ConfigError(
                f"{self.path} exists and `drover batch` did not write it; choose another --out, "
                "or remove it"
            )
        return ConfigError(
            f"{self.path}:{number}: this line is damaged, or `drover batch` did not write it; "
            "delete the line and run again"
        )

    def repair_tail(self) -> None:
        """Drop or finish a last line that a killed run left incomplete. Call `read` first."""
        with self._failing("write"):
            if os.fstat(self._fd).st_size > self._end:
                os.ftruncate(self._fd, self._end)
            if self._end and os.pread(self._fd, 1, self._end - 1) != b"\n":
                self.append(b"\n")

    def drop_failures(self) -> None:
        """Replaces the file in one step, so a kill leaves the old one or the new."""
        draft = self._real.with_name(f".{self._real.name}.drover-draft")
        with self._failing("rewrite"), contextlib.ExitStack() as undo:
            draft.unlink(missing_ok=True)
            fd = self._lock(draft)
            undo.callback(os.close, fd)
            undo.callback(draft.unlink, missing_ok=True)
            os.fchmod(fd, stat.S_IMODE(os.fstat(self._fd).st_mode))
            with open(fd, "ab", closefd=False) as file:
                for _, result, line in self.read():
                    if not result.failed:
                        file.write(line.rstrip() + b"\n")
            os.fsync(fd)
            draft.replace(self._real)
            undo.pop_all()
            os.close(self._fd)
            self._fd, self._end = fd, os.fstat(fd).st_size

    def append(self, line: bytes) -> None:
        """Unbuffered: once this returns, the line outlives the process."""
        try:
            written = 0
            while written < len(line):
                written += os.write(self._fd, line[written:])
        except OSError as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, self._end)
            raise DroverError(f"cannot write {self.path}: {error.strerror}") from None
        self._end += len(line)

    def sync(self) -> None:
        """Flushes the lines to the disk, and checks that the file is still at its path."""
        with self._failing("write"):
            os.fsync(self._fd)
            if not _is_at(self._fd, self._real):
                raise DroverError(f"{self.path} was removed or replaced during the run")

    @contextlib.contextmanager
    def _failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DroverError(f"cannot {verb} {self.path}: {error.strerror}") from None


def _is_at(fd: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(fd), path.stat())


def _lines(file: IO[str]) -> Iterator[str]:
    # The first read is short, so a huge foreign file is refused without being loaded.
    start = file.readline(2**16)
    if "batch_req_drover" in start and not start.endswith(("\n", "\r")):
        start += file.readline(_LONGEST_LINE)
    yield start
    yield from iter(lambda: file.readline(_LONGEST_LINE), "")
