"""Drover's own log, apart from Ray's: a file of JSON lines for each ingress and model replica."""

import heapq
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import NamedTuple

import orjson

from serve_app.cluster.ray_compat.disk import prune

_FOLDER = "drover-1"
"""Under Ray's logs. The 1 is its format version."""
_FILE_BYTES, _FOLDER_BYTES = 20 * 2**20, 100 * 2**20
REQUESTS = "requests"
Offsets = dict[int, int]
"""How much of each file has been read, by inode, which a rotation does not change."""


class LogEntry(NamedTuple):
    time: float
    level: str
    source: str
    """The logger's name after `drover.`."""
    model: str
    text: str


class _Formatter(logging.Formatter):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model

    def format(self, record: logging.LogRecord) -> str:
        model, source = getattr(record, "model", self._model), record.name.partition(".")[2]
        text = super().format(record).encode(errors="replace").decode()
        return orjson.dumps([record.created, record.levelname, source, model, text]).decode()


def handler(logs: Path, replica: str, model: str) -> logging.Handler:
    (folder := logs / _FOLDER).mkdir(exist_ok=True)
    threading.Thread(target=prune, args=(folder, _FOLDER_BYTES), daemon=True).start()
    made = RotatingFileHandler(folder / f"{replica}.jsonl", "a", _FILE_BYTES, 1, "utf-8", True)
    made.setFormatter(_Formatter(model))
    return made


def read_new(logs: Path, offsets: Offsets, model: str, most: int) -> tuple[list[LogEntry], Offsets]:
    """The last `most` entries that are new, oldest first. An empty `model` means all."""
    after: Offsets = {}

    def entries() -> Iterator[LogEntry]:
        for path in (logs / _FOLDER).glob("*.jsonl*"):
            with suppress(FileNotFoundError), path.open("rb") as file:  # It may be rotating.
                stat = os.fstat(file.fileno())
                start = offsets.get(stat.st_ino, 0)
                after[stat.st_ino] = file.seek(start if start <= stat.st_size else 0)
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    after[stat.st_ino] += len(line)
                    with suppress(ValueError, TypeError):  # A full disk leaves half a line.
                        yield LogEntry(*orjson.loads(line))

    newest = heapq.nlargest(most, (e for e in entries() if not model or e.model == model))
    return newest[::-1], after
