"""Measures the CPU time for which one thread of a process runs alone."""

import time
from contextlib import suppress

import psutil

from serve_app.engine.stalls.blame import lone_thread_s


class ThreadClock:
    def __init__(self, pid: int | None) -> None:
        self._pid = pid
        self._read_at = time.monotonic()
        self._times: dict[int, float] = {}

    def lone_thread_s(self) -> float:
        """The time for which one thread has run alone, since the last reading."""
        before, began = self._times, self._read_at
        self._read_at, self._times = time.monotonic(), self._read()
        used = [now - before[thread] for thread, now in self._times.items() if thread in before]
        lone_s = lone_thread_s(used)
        # Where only the whole process can be read, more than a core's time means several threads.
        return lone_s if lone_s <= 1.25 * (self._read_at - began) else 0.0

    def _read(self) -> dict[int, float]:
        with suppress(psutil.Error):
            if self._pid:
                process = psutil.Process(self._pid)
                with suppress(psutil.AccessDenied):  # macOS shows threads only to root.
                    return {thread.id: thread.user_time for thread in process.threads()}
                return {0: process.cpu_times().user}
        return {}
