"""One worker at a time for a download, conversion or copy, across the nodes that share a folder.

A lease is a folder made with mkdir, which is atomic on NFS, and it holds the worker's scratch
files. File locks would not do: some mounts keep them to one host, or keep a dead host's for ever.
A successor takes the next number, so it need not delete what another user left. Leases only save
work: results are published by rename, and are whole even if two workers overlap.
"""

import os
import re
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from serve_app.store import disk

HEARTBEAT_S = 2.0
STALE_AFTER_S = 30.0
_POLL_S = 0.1
_OWNER = "owner.json"


@contextmanager
def lease(work: Path, key: str, waiting: Callable[[str], None]) -> Iterator[Path]:
    """Wait for the key, telling `waiting` which host has it, then give an empty scratch folder."""
    folder = _acquire(work, key, waiting)
    scratch, done = folder / uuid.uuid4().hex, threading.Event()
    owner = {"host": socket.gethostname(), "system": _pid_namespace(), "pid": os.getpid()}
    try:
        disk.write_record(folder / _OWNER, {**owner, "id": scratch.name})
        threading.Thread(target=_heartbeat, args=(folder / _OWNER, done), daemon=True).start()
        disk.new_folder(scratch)
        for other in disk.children(work):
            if other != folder and is_abandoned(other):
                with suppress(OSError):
                    disk.discard(other)
        yield scratch
    finally:
        done.set()
        with suppress(OSError):
            # If this process was paused for long, another worker may own the folder now.
            if (disk.read_record(folder / _OWNER) or {}).get("id") in (None, scratch.name):
                disk.discard(folder)


def is_abandoned(folder: Path) -> bool:
    if re.fullmatch(r"\.trash-[0-9a-f]{32}", folder.name):
        return True
    if not re.fullmatch(r"\w+\.\d{6}\.lease", folder.name):
        return False
    owner = disk.read_record(folder / _OWNER) or {}
    if owner.get("system") == _pid_namespace() and not _is_running(owner.get("pid")):
        return True
    try:
        return _now(folder.parent) - _last_heartbeat(folder) > STALE_AFTER_S
    except OSError:
        return False


def _acquire(work: Path, key: str, waiting: Callable[[str], None]) -> Path:
    reported, pause = False, _POLL_S
    while True:
        leases = sorted(work.glob(f"{key}.*.lease"))
        if not leases or is_abandoned(leases[-1]):
            number = int(leases[-1].name.split(".")[-2]) + 1 if leases else 0
            with suppress(FileExistsError):
                disk.new_folder(folder := work / f"{key}.{number:06}.lease")
                return folder
        elif not reported and (owner := disk.read_record(leases[-1] / _OWNER)):
            waiting(str(owner.get("host")))
            reported = True
        time.sleep(pause)
        pause = min(pause * 1.1, 1)


def _heartbeat(owner: Path, done: threading.Event) -> None:
    while not done.wait(HEARTBEAT_S):
        with suppress(OSError):
            os.utime(owner)


def _last_heartbeat(folder: Path) -> float:
    try:
        # Opening makes NFS ask the server; a plain stat may be a minute old.
        with (folder / _OWNER).open("rb") as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return folder.stat().st_mtime


def _now(folder: Path) -> float:
    """The file server's clock, which stamps the heartbeats. This node's may differ."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            return os.fstat(probe.fileno()).st_mtime
    except OSError:
        return time.time()


def _pid_namespace() -> str:
    """Identifies this boot and container. Process ids are comparable only within one."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def _is_running(pid: object) -> bool:
    import psutil

    try:
        return isinstance(pid, int) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
