"""Reads an engine's output, and logs it with a rate limit and without users' prompts."""

import logging
import os
import re
import time
from collections import deque
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO

from serve_app.config.log_file import LogFile

logger = logging.getLogger("drover.engine")

_LEVELS = {"W": logging.WARNING, "E": logging.ERROR}
_PREFIX = re.compile(r"(?:[\d.]+ )?([DIWE]) ")
_FATAL = re.compile(r"\S+:\d+: |GGML_|terminate called|\s+what\(\):|CUDA error|ROCm error")
# Where the engine's messages about a request begin to quote it.
_QUOTATION = re.compile(r"""(['"`{]|at pos \d+:|\b(?:old|new|input|output|prompt|grammar):).*""")
# This warning is dropped: only the replica can reach the socket, and the ingress checks keys.
_NOT_APPLICABLE = "no API key is set"
_NOT_KEPT = re.compile(
    r"prompt state size (\d+\.?\d*) MiB exceeds|failed to allocate memory for prompt cache"
)
_READ_BYTES = 65536
_MAX_LINE = 500
_BURST = 300
_LINES_PER_S = 5


class EngineLog:
    def __init__(self, name: str, *, verbose: bool = False) -> None:
        self.serving = False
        """Set once the engine takes calls, after which its lines may hold what users sent."""
        self.prompts_not_kept = 0
        """Conversations that the engine could not put in its prompt cache."""
        self._name = name
        self._verbose = verbose
        self._tail: deque[str] = deque(maxlen=30)
        self._allowance = float(_BURST)
        self._refilled = time.monotonic()
        self._dropped = 0

    def tail(self) -> str:
        return "\n".join(self._tail.copy())

    def drain(self, pipe: IO[bytes], path: Path | None = None) -> None:
        """Read until the pipe closes. Runs on a thread, so the engine never waits for the loop.

        The file at `path` gets all of the output, unchanged.
        """
        unfinished = b""
        with pipe, ExitStack() as stack:
            file = None
            try:
                file = stack.enter_context(closing(LogFile(path))) if path else None
            except OSError as error:
                self._emit(logging.WARNING, f"cannot write the log file {path}: {error.strerror}")
            while data := os.read(pipe.fileno(), _READ_BYTES):
                if file:
                    file.write(data)
                *lines, unfinished = (unfinished + data).split(b"\n")
                unfinished = unfinished[:_MAX_LINE]
                # Parsing a flood would slow the replica, so only its last lines are kept.
                self._dropped += max(0, len(lines) - _BURST)
                for line in lines[-_BURST:]:
                    self._handle_line(line)
                if self.serving:
                    # Waking for each line would take the GIL from the event loop, mid-request.
                    time.sleep(0.05 if len(data) < _READ_BYTES // 8 else 0.001)
        self._handle_line(unfinished)

    def _handle_line(self, raw: bytes) -> None:
        line = raw[:_MAX_LINE].decode(errors="replace").rstrip()
        prefix = _PREFIX.match(line)
        level = _LEVELS.get(prefix[1], logging.INFO) if prefix else logging.INFO
        if dropped := _NOT_KEPT.search(line):
            self.prompts_not_kept += 1
            size = f" of {float(dropped[1]):.0f} MiB" if dropped[1] else ""
            advice = "it is computed again if it loses its slot; raise `prompt_cache`"
            self._emit(logging.WARNING, f"a conversation{size} does not fit the cache, so {advice}")
        if self.serving and not self._verbose:
            if not prefix and _FATAL.match(line):
                level = logging.ERROR
            if level == logging.INFO:
                return
            line = _QUOTATION.sub("[...]", line)
        if not line or _NOT_APPLICABLE in line:
            return
        self._tail.append(line)
        # While it serves, the engine's warnings are about cancelled calls and cache upkeep.
        if self._verbose or not self.serving or level == logging.ERROR:
            self._emit(level, line)

    def _emit(self, level: int, line: str) -> None:
        now = time.monotonic()
        self._allowance = min(_BURST, self._allowance + (now - self._refilled) * _LINES_PER_S)
        self._refilled = now
        if self._allowance < 1:
            self._dropped += 1
            return
        self._allowance -= 1
        skipped = f" ({self._dropped} earlier lines left out)" if self._dropped else ""
        self._dropped = 0
        logger.log(level, "%s: %s%s", self._name, line, skipped)
