"""A child process that is pinned to its cores from its start and never outlives its parent."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from serve_app.engine.process.log import EngineLog
from serve_app.engine.process.log_option import take_log_file

# The guard is a shell that kills the child when a pipe from the parent closes, as it does however
# the parent dies. Unlike PR_SET_PDEATHSIG, that works on macOS and whichever thread started it.
_GUARD = """trap '' INT TERM HUP
read -r pid
read -r dismissed || { kill -9 "$pid"; rm -rf -- "$1"; }"""
# The child sends the guard its pid before it execs the engine, so the engine never runs unguarded.
_REPORT_PID = 'echo $$ >&0 && exec "$@" </dev/null'
_DRAIN_S = 2


class Process:
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        cores: Sequence[int] | None,
        folder: Path,
        log: EngineLog,
    ) -> None:
        """Start it. If the parent dies first, the child is killed and `folder` removed."""
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        """The exit code, or minus the signal."""
        command, env, log_file = take_log_file(command, env)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "drover-guard", str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": env.get("PATH", "") + os.pathsep + os.defpath},
        )
        try:
            with _pinned(cores):
                self._child = subprocess.Popen(
                    ["/bin/sh", "-c", _REPORT_PID, "drover", *command],
                    stdin=self._guard.stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=env,
                )
        except BaseException:
            self._guard.communicate(b"\n\n")
            raise
        self.pid = self._child.pid
        self._handle = psutil.Process(self.pid)
        self._log_reader = threading.Thread(
            target=log.drain, args=(self._child.stdout, log_file), daemon=True
        )
        self._log_reader.start()
        threading.Thread(target=self._wait, daemon=True).start()

    async def stop(self, grace_s: float) -> None:
        """Send SIGTERM, then SIGKILL after `grace_s`, and wait up to 10 s more for the exit."""
        tree = self._process_tree()
        try:
            if grace_s:
                _signal(tree, signal.SIGTERM)
                _signal(tree, signal.SIGCONT)  # A suspended process would not act on SIGTERM.
                await asyncio.wait([self.exited], timeout=grace_s)
        finally:
            _signal(tree, signal.SIGKILL)
        await asyncio.wait([self.exited], timeout=10)

    def is_suspended(self) -> bool:
        with suppress(psutil.Error):
            return self._handle.status() == psutil.STATUS_STOPPED
        return False

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            times = self._handle.cpu_times()
            return times.user + times.system
        return 0.0

    def listens(self, port: int) -> bool:
        for process in self._process_tree():
            with suppress(psutil.Error):
                sockets = process.net_connections("tcp4")
                if any(s.status == psutil.CONN_LISTEN and s.laddr[1] == port for s in sockets):
                    return True
        return False

    def _process_tree(self) -> list[psutil.Process]:
        # DROVER_LLAMA_SERVER may name a script that runs the engine as its own child.
        with suppress(psutil.Error):
            if not self.exited.done():
                return [self._handle, *self._handle.children(recursive=True)]
        return []

    def _wait(self) -> None:
        code = self._child.wait()
        self._guard.communicate(b"\n\n")
        # The last lines say why it ended. The wait is bounded, as its children may hold the pipe.
        self._log_reader.join(_DRAIN_S)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.exited.set_result, code)


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


@contextmanager
def _pinned(cores: Sequence[int] | None) -> Iterator[None]:
    """Narrow this thread's affinity for a moment, since a child inherits it for all threads."""
    if sys.platform != "linux" or not cores:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
