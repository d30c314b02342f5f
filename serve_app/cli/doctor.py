"""`drover doctor`"""

import os
import platform
import shutil
from importlib.metadata import version
from pathlib import Path

import typer

from serve_app.cli.output import results, warn
from serve_app.config.home import drover_home
from serve_app.config.units import human
from serve_app.engine.build import config_ini
from serve_app.engine.build.binary import Binary, cpu_features, devices, vector_warning
from serve_app.engine.hardware import resources
from serve_app.engine.hardware.gpus import Gpu, find_gpus
from serve_app.engine.install.find import find_engine, override
from serve_app.engine.install.gpus import why_no_gpu
from serve_app.engine.install.sources import gpu_use, sources_for
from serve_app.errors import DroverError, EngineError
from serve_app.store.hub_cache import cache_root
from serve_app.store.inventory import list_store


def doctor() -> None:
    """Show this machine's engine, processors, GPUs, memory and caches."""
    _row("drover", f"{version('drover')}, Ray {version('ray')}, Python {platform.python_version()}")
    cores, quota = resources.topology(), resources.cpu_quota()
    counts = f"{len(resources.usable_cores())} logical, {len(cores)} physical"
    _row("cores", f"{counts}, {resources.performance_cores()} for a model's threads")
    _row("CPU quota", f"{quota:g}" if quota else "none")
    _row(
        "memory", f"{human(resources.available_memory())} free of {human(resources.total_memory())}"
    )
    _row("DROVER_HOME", _folder(drover_home()))
    _row("Hub cache", _folder(cache_root()))
    stored = list_store()
    _row("stored", f"{len(stored)} items, {human(sum(item.size_bytes for item in stored))}")
    _show_gpus()
    try:
        engine = find_engine(install=False)
        _row("engine", f"{engine.path} ({engine.origin})")
        _row("build", engine.build)
        _row("CPU features", " ".join(sorted(cpu_features(engine))) or "not reported")
        for file, key, value in config_ini.settings(engine, os.environ):
            _row("config.ini", f"{config_ini.describe(key, value)} ({file})")
    except EngineError as error:
        _row("engine", error.message)
        raise typer.Exit(1) from None
    if warning := vector_warning(engine):
        warn(warning)


def _show_gpus() -> None:
    gpus = find_gpus()
    wanted = any(not gpu.obstacle for gpu in gpus)
    _rows("GPUs", [_gpu(gpu) for gpu in gpus] or ["none found"])
    if not wanted and not override():
        return
    try:
        engine = find_engine(gpu=True, install=False)
        listed = _devices(engine)
    except DroverError as error:
        if wanted:
            planned = ", or else ".join(str(s) for s in sources_for(gpu_use()) if s.available)
            _row("GPU engine", error.message + ("" if override() else f": {planned}"))
        return
    if wanted or listed:
        _row("GPU engine", f"{engine.path} ({engine.origin}), build {engine.build}")
        _rows("it lists", listed or [f"no GPU. {why_no_gpu(engine)}"])


def _gpu(gpu: Gpu) -> str:
    size = f" ({human(gpu.memory)})" if gpu.memory else ""
    use = f"not used: {gpu.obstacle}" if gpu.obstacle else f"for a {gpu.back_end} build"
    return f"{gpu.name}{size}, {use}"


def _devices(engine: Binary) -> list[str]:
    return [
        f"{d.name}: {d.description} ({human(d.free_bytes)} free of {human(d.total_bytes)})"
        for d in devices(engine, os.environ)
    ]


def _rows(label: str, lines: list[str]) -> None:
    for number, line in enumerate(lines):
        _row("" if number else label, line)


def _row(label: str, text: str) -> None:
    results.print(f"{label:<14}{text}")


def _folder(path: Path) -> str:
    existing = next(p for p in (path, *path.parents) if p.exists())
    if not existing.is_dir():
        return f"{path} (unusable: {existing} is a file; name a folder)"
    access = "writable" if os.access(existing, os.W_OK) else "read-only"
    return f"{path} ({access}, {human(shutil.disk_usage(existing).free)} free)"
