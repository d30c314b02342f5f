"""Keeps Ray's temporary folder from filling its disk, and says so when something has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from serve_app.config.temp_folder import is_full, no_room

_RAY_NAMES = ("ray", "gcs_server", "python")
_LEAST_FREE = 16 * 2**20
_BLOCK = 2**16
"""The least that a file counts for, which limits their number too."""


def why_full(folder: Path) -> str:
    """Empty if there is room."""
    return no_room("Ray's files", folder) if is_full(folder, _LEAST_FREE) else ""


def prune(folder: Path, most_bytes: int) -> None:
    """Once it holds too much, deletes the oldest files that no process has open, down to half."""
    found = []
    for parent, _, names in os.walk(folder.resolve()):
        for name in names:
            with suppress(FileNotFoundError):  # It may be rotating.
                stat = (path := Path(parent, name)).lstat()
                found.append((stat.st_mtime, max(stat.st_size, _BLOCK), path))
    total = sum(size for _, size, _ in found)
    if total <= most_bytes:
        return
    in_use = set(_open_in_ray())
    for _, size, path in sorted(found):
        if total > most_bytes // 2 and str(path) not in in_use:
            path.unlink(missing_ok=True)
            total -= size


def _open_in_ray() -> Iterator[str]:
    """Other programs are not asked, since their files could be on a mount that hangs."""
    for process in psutil.process_iter(["name"]):
        if process.info["name"].lower().startswith(_RAY_NAMES) or process.pid == os.getpid():
            with suppress(psutil.Error):  # It has ended, or is another user's.
                yield from (file.path for file in process.open_files())
