"""Which llama-server runs: DROVER_LLAMA_SERVER, else a bundle's, PATH's or a managed one."""

import logging
import shutil
import sys
from pathlib import Path

from serve_app.config.bundle import active_bundle
from serve_app.config.home import offline
from serve_app.config.variables import variable
from serve_app.engine.build.binary import OLDEST_BUILD, Binary, probe, too_old
from serve_app.engine.install import choice
from serve_app.engine.install.folder import Report, engine_in, engines_folder, locked, not_installed
from serve_app.engine.install.named import VARIABLE, named_engine
from serve_app.engine.install.sources import (
    Source,
    Use,
    gpu_use,
    require_usable_gpu,
    sources_for,
)
from serve_app.errors import EngineError

logger = logging.getLogger("drover.engine")


def find_engine(*, gpu: bool = False, report: Report = logger.info, install: bool = True) -> Binary:
    """The engine for this node. With `install=False`, one that is missing is an error."""
    if named := variable(VARIABLE):
        binary = named_engine(named, report, install)
    elif bundle := active_bundle():
        binary = probe(bundle.engine(gpu), "DROVER_BUNDLE")
    elif on_path := shutil.which("llama-server"):
        binary = probe(Path(on_path), "PATH")
    else:
        binary = chosen_engine(gpu_use() if gpu else "cpu", report=report, install=install)
    if too_old(binary):
        own = override()
        remedy = f"replace it, or stop using {own}" if own else "run `drover engine upgrade`"
        raise EngineError(
            f"{binary.path} ({binary.build}) is too old: the oldest build of llama.cpp that is "
            f"known to work is b{OLDEST_BUILD}; {remedy}"
        )
    return binary


def override() -> str | None:
    """What takes the place of the managed engines on this node, if anything does."""
    if name := next(filter(variable, (VARIABLE, "DROVER_BUNDLE")), None):
        return name
    return "the llama-server on PATH" if shutil.which("llama-server") else None


def chosen_engine(use: Use, *, report: Report = logger.info, install: bool = True) -> Binary:
    """The managed engine for a use: the first that installs, and that one until it is upgraded."""
    if binary := choice.engine(use):
        return binary
    if not install or offline():
        # conda-forge's CPU build can drive Vulkan, but an install would try the official one.
        undecided = use in ("rocm", "vulkan") and Source("release").available and not offline()
        if undecided or not (found := _any_installed(use)):
            what = "llama.cpp" if use == "cpu" else f"the {use} build of llama.cpp"
            raise not_installed(what, engines_folder())
        if install:
            choice.save(use, found[0])
        return found[1]
    try:
        lock = locked(choice.file(use), report)
    except EngineError:
        if found := _any_installed(use):  # DROVER_HOME may be read-only.
            return found[1]
        raise
    with lock:
        if binary := choice.engine(use):
            return binary
        # The first release recorded no choice for GPUs, so what it installed for them stays.
        sources = sources_for(use)
        conda = sources[-1]
        if (use == "cuda" or sys.platform == "darwin") and conda.folder.exists():
            sources = [conda]
        elif use != "cpu":
            require_usable_gpu()
        source, binary = _first_that_installs(sources, report)
        choice.save(use, source)
        return binary


def _any_installed(use: Use) -> tuple[Source, Binary] | None:
    for source in sources_for(use):
        if binary := engine_in(source.folder):
            return source, binary
    return None


def _first_that_installs(sources: list[Source], report: Report) -> tuple[Source, Binary]:
    errors: list[str] = []
    for source in sources:
        if not source.available and not source.folder.exists():
            continue
        if errors:
            report(f"{errors[-1]}\nUsing {source} instead")
        try:
            return source, source.install(report)
        except EngineError as error:
            errors.append(f"Cannot install {source}: {error}")
    remedy = f"Check the network, or set {VARIABLE} to a llama-server binary or archive."
    raise EngineError("\n".join([*errors, remedy]))
