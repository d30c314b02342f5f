"""Ends a private node's processes, those whose parent has died included."""

import contextlib
import os
import time
from collections.abc import Iterator

import psutil

_WAIT_S = 5


def end_session(leader: int) -> None:
    """Kills all in the session that `leader` began, and its descendants, but not this process."""
    deadline = time.monotonic() + _WAIT_S
    known: set[psutil.Process] = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        known.update(psutil.Process(leader).children(recursive=True))
    # One may start another before it is killed, so this looks again until there is none.
    while (known := set(filter(_kill, known.union(_session(leader))))) and (
        time.monotonic() < deadline
    ):
        time.sleep(0.02)
    psutil.wait_procs(psutil.Process().children() if leader == os.getpid() else (), timeout=1)


def _session(leader: int) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            # macOS lists a process 0, which to `getsid` means this one.
            if process.pid not in (0, os.getpid()) and os.getsid(process.pid) == leader:
                yield process


def _kill(process: psutil.Process) -> bool:
    """Whether it was still running."""
    try:
        process.kill()
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
