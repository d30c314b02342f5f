"""The record of which managed engine serves each use, so that none changes by itself."""

import contextlib
from pathlib import Path
from typing import Any

from serve_app.config.records import read_record
from serve_app.engine.build.binary import Binary
from serve_app.engine.build.records import FORMAT, write_record
from serve_app.engine.install.folder import engine_in, engines_folder
from serve_app.engine.install.sources import Source, Use
from serve_app.errors import EngineError


def file(use: Use) -> Path:
    return engines_folder() / f"{'default' if use == 'cpu' else use}.json"


def engine(use: Use) -> Binary | None:
    """The latest upgrade whose folder is still there, or else the first choice."""
    record = _read(use)
    names = [record.get("kind"), *record.get("upgrades", [])]
    builds = (engine_in(engines_folder() / name) for name in reversed(names) if name)
    return next(filter(None, builds), None)


def save(use: Use, source: Source) -> None:
    with contextlib.suppress(OSError):
        write_record(file(use), {"kind": source.folder.name})


def save_upgrade(use: Use, folder: Path) -> None:
    record = _read(use)
    earlier = [name for name in record.get("upgrades", []) if name != folder.name]
    write_record(file(use), record | {"upgrades": [*earlier, folder.name]})


def _read(use: Use) -> dict[str, Any]:
    record = read_record(file(use)) or {}
    if record.get("format", FORMAT) > FORMAT:
        raise EngineError(
            f"{file(use)} was written by a newer Drover; upgrade Drover or use another DROVER_HOME"
        )
    return record
