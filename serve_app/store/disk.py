"""Writing to folders that other users and other machines share."""

import errno
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from serve_app.config import records
from serve_app.config.saving import replacing
from serve_app.config.temp_folder import is_no_space
from serve_app.config.units import human
from serve_app.errors import ModelError

FORMAT = 1


def children(folder: Path) -> list[Path]:
    """What is in a folder; nothing if it cannot be read."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def files_under(folder: Path, depth: int = 6) -> list[str]:
    """The relative path of each file, including broken links but skipping hidden folders."""
    names = []
    with os.scandir(folder) as found:
        for item in found:
            if not item.is_dir():
                names.append(item.name)
            elif depth and not item.name.startswith("."):
                with suppress(OSError):
                    names += [f"{item.name}/{n}" for n in files_under(Path(item), depth - 1)]
    return sorted(names)


def make_folder(root: Path, folder: Path) -> Path:
    """Create a folder under the root. Each new level gets its parent's mode, despite the umask."""
    root.mkdir(parents=True, exist_ok=True)
    for part in folder.relative_to(root).parts:
        root /= part
        with suppress(FileExistsError):
            new_folder(root)
    return folder


def new_folder(folder: Path) -> None:
    folder.mkdir()
    with suppress(OSError):  # some mounts have no permissions
        folder.chmod(stat.S_IMODE(folder.parent.stat().st_mode) | stat.S_IRWXU)


def sync_and_chmod(file: Path, mask: int = 0o644) -> None:
    """Flush a file to the disk, and give it its folder's permissions."""
    with file.open("rb") as handle:
        os.fsync(handle.fileno())
    with suppress(OSError):
        file.chmod(file.parent.stat().st_mode & mask)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text)
        sync_and_chmod(draft, 0o666)


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **record}, indent=1))


def read_record(path: Path) -> dict[str, Any] | None:
    """None if it is missing, damaged, or in a later release's format."""
    record = records.read_record(path)
    return record if record and record["format"] == FORMAT else None


def discard(folder: Path) -> None:
    """Rename a folder and then delete it, so that no reader sees it half deleted."""
    shutil.rmtree(move_to_trash(folder), ignore_errors=True)


def move_to_trash(folder: Path) -> Path:
    return folder.rename(folder.with_name(f".trash-{uuid.uuid4().hex}"))


def require_space(folder: Path, size: int, what: object) -> None:
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < size:  # some network mounts report no sizes at all
        raise OSError(errno.ENOSPC, f"{what} needs {human(size)} and {human(usage.free)} is free")


@contextmanager
def writing(root: Path, setting: str) -> Iterator[None]:
    """Turn an OSError into a ModelError that names the setting that chooses `root`."""
    try:
        yield
    except OSError as error:
        cause, remedy = f"cannot write to {root}", "Make it writable for this user"
        if is_no_space(error):
            cause, remedy = f"the disk that holds {root} is full", "Free some space"
        elif error.errno == errno.EROFS:
            remedy = "Run `drover pull` where it is writable"
        raise ModelError(
            f"{cause}: {error.strerror or error}. {remedy}, or point {setting} at another folder"
        ) from None
