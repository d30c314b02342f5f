"""`drover doctor`"""

import os
import platform
import shutil
from importlib.metadata import version
from pathlib import Path

import typer

from serve_app.cli.output import results, warn
from serve_app.config.home import drover_home
from serve_app.engine.build.binary import cpu_features, devices, vector_warning
from serve_app.engine.hardware import resources
from serve_app.engine.install.find import find_engine
from serve_app.errors import EngineError
from serve_app.store.disk import human
from serve_app.store.hub_cache import cache_root
from serve_app.store.inventory import list_store


def doctor() -> None:
    """Show this machine's engine, processors, memory and caches."""
    _row("drover", f"{version('drover')}, Ray {version('ray')}, Python {platform.python_version()}")
    cores, quota = resources.topology(), resources.cpu_quota()
    _row("cores", f"{len(resources.usable_cores())} logical, {len(cores)} physical")
    _row("CPU quota", f"{quota:g}" if quota else "none")
    _row(
        "memory", f"{human(resources.available_memory())} free of {human(resources.total_memory())}"
    )
    _row("DROVER_HOME", _folder(drover_home()))
    _row("Hub cache", _folder(cache_root()))
    stored = list_store()
    _row("stored", f"{len(stored)} items, {human(sum(item.size_bytes for item in stored))}")
    try:
        engine = find_engine(install=False)
        _row("engine", f"{engine.path} ({engine.origin})")
        _row("build", engine.build)
        _row("CPU features", " ".join(sorted(cpu_features(engine))) or "not reported")
        gpus = [f"{d.description} ({human(d.total_bytes)})" for d in devices(engine, os.environ)]
        _row("GPUs", ", ".join(gpus) or "none that this engine can use")
    except EngineError as error:
        _row("engine", error.message)
        raise typer.Exit(1) from None
    if warning := vector_warning(engine):
        warn(warning)


def _row(label: str, text: str) -> None:
    results.print(f"{label:<14}{text}")


def _folder(path: Path) -> str:
    existing = next(p for p in (path, *path.parents) if p.exists())
    if not existing.is_dir():
        return f"{path} (unusable: {existing} is a file; name a folder)"
    access = "writable" if os.access(existing, os.W_OK) else "read-only"
    return f"{path} ({access}, {human(shutil.disk_usage(existing).free)} free)"
