"""Installs a newer managed engine beside the one in use, and makes it the choice."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from serve_app.config.home import offline
from serve_app.config.records import read_record
from serve_app.engine.build.binary import Binary, build_number, read_version
from serve_app.engine.build.libraries import gpu_libraries
from serve_app.engine.install import choice
from serve_app.engine.install.find import chosen_engine
from serve_app.engine.install.folder import MANIFEST, NotNewer, Report, locked
from serve_app.engine.install.sources import Source, Use, sources_for
from serve_app.errors import EngineError


@dataclass(frozen=True)
class Upgrade:
    binary: Binary
    folder: Path


def upgrade(use: Use, report: Report) -> tuple[Binary, Upgrade | None]:
    """The engine that was in use, and its successor if any source has a newer build."""
    if offline():
        raise EngineError("DROVER_OFFLINE forbids downloading an engine; unset it to upgrade")
    old = chosen_engine(use, report=report)
    with locked(choice.file(use), report):
        old = choice.engine(use) or old  # Another upgrade may just have ended.
        above = build_number(old.build) or _package_version(old) or 1

        def require_newer(server: Path) -> None:
            # A build that reports no number was chosen by its package's.
            if (number := build_number(build := read_version(server))) and number <= above:
                raise NotNewer(f"{source} is {build}")

        answered = False
        for source in _candidates(use, old):
            names = (
                source.folder.with_name(f"{source.folder.name}-{n}") for n in itertools.count(2)
            )
            folder = next(name for name in names if not name.exists())
            try:
                new = source.install(report, folder, above=above, check=require_newer)
            except NotNewer as answer:
                answered = True
                report(f"Nothing newer: {answer}")
            except EngineError as error:
                report(f"Cannot install {source}: {error}")
            else:
                choice.save_upgrade(use, folder)
                return old, Upgrade(new, folder)
    if not answered:
        raise EngineError(f"no source could supply a newer build; {old.build} stays in use")
    return old, None


def _package_version(binary: Binary) -> int | None:
    """conda-forge's packages are numbered as llama.cpp's builds are."""
    manifest = read_record(binary.path.parent.parent / MANIFEST) or {}
    return build_number(manifest.get("sources", {}).get("llama.cpp", ""))


def _candidates(use: Use, old: Binary) -> list[Source]:
    sources = sources_for(use)
    if use == "cpu" and Source("release") not in sources:
        sources.insert(1, Source("release"))  # A new architecture reaches these before Debian.
    if any("hip" in library.name for library in gpu_libraries(old.path)):
        sources = sources[:1]  # Vulkan is no upgrade of ROCm.
    # conda-forge's is slower, so it replaces only itself.
    return [s for s in sources if s.available and (s.kind != "conda-forge" or s.kind == old.origin)]
