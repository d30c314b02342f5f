"""Exclusive locks on files and folders, which the kernel drops when their holder dies."""

import fcntl
import os
from contextlib import suppress


class Flock:
    """Owns a descriptor until it is closed. A forked child does not inherit the lock."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        _held.add(self)

    def close(self) -> None:
        with suppress(KeyError):
            _held.remove(self)
            os.close(self._descriptor)


def try_flock(descriptor: int) -> Flock | None:
    """Take over the descriptor and lock it. None if the lock is held elsewhere."""
    lock = Flock(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        lock.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return lock


def _close_all() -> None:
    # exec closes them anyway, but a plain fork would keep a dead parent's locks held.
    for lock in list(_held):
        lock.close()


_held: set[Flock] = set()
os.register_at_fork(after_in_child=_close_all)
