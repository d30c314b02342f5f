"""A launcher's note of itself, by which commands find it, even before Ray has started."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, ValidationError

from serve_app.cli.output import warn
from serve_app.config.saving import save
from serve_app.config.temp_folder import usual_temp_folder
from serve_app.jobs.endpoint import EndpointConfig

_PREFIX = "drover-server-1-"
"""The 1 is its format version."""


class ServerRecord(BaseModel):
    pid: int
    began: float
    """When its process did, since a pid is used again."""
    state: str = "starting"
    doing: str = ""
    models: tuple[str, ...] = ()
    private: bool = True
    """False if it has joined a cluster."""
    address: str = ""
    logs: str = ""
    url: str = ""
    key: str = ""

    @property
    def endpoint(self) -> EndpointConfig:
        return EndpointConfig(self.url, self.key)

    def process(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            found = psutil.Process(self.pid)
            if abs(_began(found) - self.began) < 1 and found.status() != psutil.STATUS_ZOMBIE:
                return found
        return None


class Announcement:
    """This process's record, which only its user can read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.record = ServerRecord(pid=os.getpid(), began=_began(psutil.Process()))

    def update(self, **changes: Any) -> None:
        self.record = self.record.model_copy(update=changes)
        try:
            save(self._path, self.record.model_dump_json())
        except OSError as error:
            warn(f"cannot write {self._path}, by which other commands find this: {error.strerror}")


@contextlib.contextmanager
def announced() -> Iterator[Announcement]:
    path = usual_temp_folder() / f"{_PREFIX}{os.urandom(8).hex()}.json"
    announcement = Announcement(path)
    announcement.update()
    try:
        yield announcement
    finally:
        path.unlink(missing_ok=True)


def records() -> list[ServerRecord]:
    """Of this user's launchers that are alive, oldest first."""
    found = []
    for path in usual_temp_folder().glob(f"{_PREFIX}*.json"):
        with contextlib.suppress(OSError, ValidationError):  # It has just gone, or is not ours.
            if path.lstat().st_uid == os.getuid():
                record = ServerRecord.model_validate_json(path.read_bytes())
                if record.process():
                    found.append(record)
                else:
                    path.unlink()
    return sorted(found, key=lambda record: record.began)


def _began(process: psutil.Process) -> float:
    """On Linux, counted from the boot, which a change of the clock does not move."""
    return process.create_time() - (psutil.boot_time() if psutil.LINUX else 0)
