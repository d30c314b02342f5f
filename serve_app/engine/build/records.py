"""Small JSON files that describe engines, and a cache of what binaries said of themselves."""

import contextlib
import hashlib
import json
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from serve_app.config.home import drover_home
from serve_app.config.records import read_record
from serve_app.config.saving import replacing

FORMAT = 1


def write_record(path: Path, fields: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_text(json.dumps({"format": FORMAT, **fields}, indent=1) + "\n")


def cached_probe(file: Path, question: str, ask: Callable[[], str]) -> str:
    """The result of `ask`, cached on disk while the file's path, size and mtime stay the same."""
    stat = file.stat()
    key = (str(file.resolve()), stat.st_size, stat.st_mtime_ns, platform.machine(), question)
    path = drover_home() / "probes" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
    record = read_record(path)
    if record and record["format"] == FORMAT and isinstance(kept := record.get("answer"), str):
        return kept
    answer = ask()
    with contextlib.suppress(OSError):  # A read-only home only costs asking again.
        write_record(path, {"file": str(file), "answer": answer})
    return answer
