"""The temporary folder, and what to say when its disk is full."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from serve_app.errors import DroverError, StorageDown

_LEAST_FREE = 2**20


def usual_temp_folder() -> Path:
    """The same folder in every process, whereas `tempfile` passes over one that is full."""
    named = filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP")))
    usable = (name for name in (*named, "/tmp", "/var/tmp") if os.access(name, os.W_OK | os.X_OK))
    return Path(next(usable, Path.cwd())).absolute()


def temp_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:  # It could write in none of its folders.
        return usual_temp_folder()


def is_no_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_full(folder: Path, needed: int = 0) -> bool:
    with suppress(OSError):
        usage = shutil.disk_usage(folder)
        # Some mounts report no sizes at all.
        return bool(usage.total) and usage.free < max(needed, _LEAST_FREE)
    return False


def no_room(what: str, folder: Path) -> str:
    return (
        f"the temporary folder {folder} has no room for {what}; free some space there, or point "
        "TMPDIR at another folder"
    )


@contextmanager
def writing_temp(
    what: str, kind: type[DroverError] = StorageDown, folder: Path | None = None
) -> Iterator[None]:
    """Turns a full disk into an error that names the folder."""
    try:
        yield
    except OSError as error:
        folder = folder or temp_folder()
        # Where all its folders are full, `tempfile` says that there is none.
        if is_no_space(error) or ("No usable temporary" in str(error) and is_full(folder)):
            raise kind(no_room(what, folder), retry_after_s=5) from None
        raise


@contextmanager
def temporary_folder(prefix: str, what: str, kind: type[DroverError]) -> Iterator[Path]:
    with (
        writing_temp(what, kind),
        tempfile.TemporaryDirectory(prefix=prefix, dir=temp_folder()) as name,
    ):
        yield Path(name)


@contextmanager
def temporary_file(what: str) -> Iterator[IO[bytes]]:
    """Write to it and flush it under `writing_temp`."""
    with writing_temp(what):
        file = tempfile.TemporaryFile(dir=temp_folder())  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # Closing tries again to write what did not fit.
            file.close()
