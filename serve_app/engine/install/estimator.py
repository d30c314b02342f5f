"""Finds a llama-fit-params that prints the engine's memory figures, installing one if need be."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

from serve_app.config.bundle import active_bundle
from serve_app.config.home import offline
from serve_app.config.records import read_record
from serve_app.engine.build.binary import Binary, run_with_flag
from serve_app.engine.build.records import cached_probe, write_record
from serve_app.engine.install import choice
from serve_app.engine.install.folder import Report, engine_in, engines_folder, locked
from serve_app.engine.install.sources import sources_for
from serve_app.errors import EngineError

PROGRAM = "llama-fit-params"
_RETRY_S = 24 * 3600


def estimator(binary: Binary, report: Report) -> Binary | None:
    """A build whose llama-fit-params has --fit-print: `binary`, or one to stand in for it."""
    if _can_estimate(binary):
        return binary
    if bundle := active_bundle():
        return _first_able(sorted(bundle.folder.glob("engines/*")))
    # A CPU build is a small download, and its figures are close to a GPU's.
    folder = engines_folder() / "estimator"
    if found := _first_able([folder]):
        return found
    with contextlib.suppress(EngineError):
        if (chosen := choice.engine("cpu")) and _can_estimate(chosen):
            return chosen
    installed = None if offline() else _install(folder, report)
    return installed or _first_able(source.folder for source in sources_for("cpu"))


def _can_estimate(binary: Binary) -> bool:
    try:
        tool = binary.tool(PROGRAM)
        return "--fit-print" in cached_probe(tool, "help", lambda: run_with_flag(tool, "--help"))
    except EngineError:
        return False


def _first_able(folders: Iterable[Path]) -> Binary | None:
    for folder in folders:
        with contextlib.suppress(EngineError):
            if (binary := engine_in(folder)) and _can_estimate(binary):
                return binary
    return None


def _install(folder: Path, report: Report) -> Binary | None:
    failure = folder.with_suffix(".json")
    with contextlib.suppress(EngineError, OSError), locked(failure, report):
        if found := _first_able([folder]):
            return found
        if time.time() - (read_record(failure) or {}).get("failed_at", 0) < _RETRY_S:
            return None
        for source in sources_for("cpu"):
            if not source.available:
                continue
            if found := _first_able([source.folder]):
                return found
            report(f"The engine has no {PROGRAM} to size models; taking it from {source}")
            try:
                return source.install(report, folder, check=_require_program)
            except EngineError as error:
                report(f"Cannot install {source}: {error}")
        write_record(failure, {"failed_at": time.time()})
    return None


def _require_program(server: Path) -> None:
    if "--fit-print" not in run_with_flag(server.with_name(PROGRAM), "--help"):
        raise EngineError(f"its {PROGRAM} is too old")
