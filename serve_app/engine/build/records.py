"""Small JSON files that describe engines, and remembered answers about binaries."""

import contextlib
import hashlib
import json
import platform
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from serve_app.config.home import drover_home
from serve_app.config.records import read_record

FORMAT = 1


def write_record(path: Path, fields: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(json.dumps({"format": FORMAT, **fields}, indent=1) + "\n")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remembered(file: Path, question: str, ask: Callable[[], str]) -> str:
    """What `ask` says of a file, kept for as long as its path, size and time stay the same."""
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
