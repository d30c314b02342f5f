"""Leaves a stream's socket unread for a moment, so that its tokens are taken several at a time.

Each wake-up of this process takes a core from the engine, and stalls all of the engine's threads.
So every resting socket is read at the same moments, or as soon as the engine closes it.
"""

import asyncio
import select
from collections import defaultdict
from collections.abc import Callable
from weakref import WeakKeyDictionary

_BLIND_S = 0.02
"""The longest rest where nothing tells that the engine has closed the socket."""


class Pacer:
    def __init__(self) -> None:
        self._resting: dict[int, Callable[[], None]] = {}
        self._due: defaultdict[float, list[int]] = defaultdict(list)
        # Linux alone can report a hang-up without also reporting data.
        self._hang_ups = select.epoll() if hasattr(select, "epoll") else None
        if self._hang_ups:
            asyncio.get_running_loop().add_reader(self._hang_ups.fileno(), self._wake_closed)

    def rest(self, fd: int, window_s: float, wake: Callable[[], None]) -> None:
        """Calls `wake` at the next multiple of `window_s`."""
        if self._hang_ups:
            self._hang_ups.register(fd, select.EPOLLRDHUP)
        else:
            window_s = min(window_s, _BLIND_S)
        self._resting[fd] = wake
        loop = asyncio.get_running_loop()
        # A timer may fire a millisecond early, which must not count as the window before.
        due = ((loop.time() + 0.002) // window_s + 1) * window_s
        if due not in self._due:
            loop.call_at(due, self._wake_due, due)
        self._due[due].append(fd)

    def wake(self, fd: int) -> None:
        """It must be called before a resting socket is closed."""
        if wake := self._resting.pop(fd, None):
            if self._hang_ups:
                self._hang_ups.unregister(fd)
            wake()

    def _wake_due(self, due: float) -> None:
        for fd in self._due.pop(due):
            self.wake(fd)

    def _wake_closed(self) -> None:
        for fd, _ in self._hang_ups.poll(0) if self._hang_ups else ():
            self.wake(fd)


_pacers: WeakKeyDictionary[asyncio.AbstractEventLoop, Pacer] = WeakKeyDictionary()


def pacer() -> Pacer:
    """The one that all the sockets of this event loop share."""
    loop = asyncio.get_running_loop()
    if loop not in _pacers:
        _pacers[loop] = Pacer()
    return _pacers[loop]
