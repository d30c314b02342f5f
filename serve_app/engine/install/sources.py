"""Where managed engines come from, and in which order those sources are tried.

`release` and `conda` are imported only where they are used, since they slow every command's start.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from serve_app.config.variables import NO, variable
from serve_app.engine.build.binary import Binary, probe
from serve_app.engine.hardware.gpus import Gpu, find_gpus, unhidden
from serve_app.engine.install import debian
from serve_app.engine.install.folder import (
    Contents,
    Report,
    engines_folder,
    install_once,
    installed,
)
from serve_app.errors import EngineError

Kind = Literal["debian", "release", "conda-forge"]
Use = Literal["cpu", "cuda", "rocm", "vulkan"]
"""What an engine is for. Metal is none of them, since every macOS build has it."""

_LABELS = {"cpu": "", "cuda": " CUDA", "rocm": " ROCm", "vulkan": " Vulkan"}
_OWNERS = {"debian": "Debian's", "release": "llama.cpp's official", "conda-forge": "conda-forge's"}


@dataclass(frozen=True)
class Source:
    kind: Kind
    back_end: Use = "cpu"

    def __str__(self) -> str:
        return f"{_OWNERS[self.kind]}{_LABELS[self.back_end]} build"

    @property
    def folder(self) -> Path:
        """Where its first install goes."""
        # conda-forge has one build for CPUs and Vulkan.
        plain = self.back_end == "cpu" or self == Source("conda-forge", "vulkan")
        return engines_folder() / (self.kind if plain else f"{self.kind}-{self.back_end}")

    @property
    def available(self) -> bool:
        """Whether this node may download from it."""
        if self.kind == "release":
            return variable("DROVER_LLAMA_RELEASES").lower() not in NO
        return self.kind != "debian" or debian.is_debian()

    def install(
        self,
        report: Report,
        folder: Path | None = None,
        *,
        above: int = 0,
        check: Callable[[Path], None] = lambda _: None,
    ) -> Binary:
        """Its build in `folder`, installed first if need be.

        With `above`, a source that can tell offers only a later build than that. `check` gets the
        new llama-server, and may raise to keep it from being published.
        """
        home = folder or self.folder

        def fill(target: Path, scratch: Path) -> Contents:
            if self.kind == "debian":
                contents = debian.install(target, scratch, report)
            elif self.kind == "release":
                from serve_app.engine.install import release

                contents = release.install(target, scratch, report, self.back_end, above)
            else:
                from serve_app.engine.install import conda

                cuda = self.back_end == "cuda"
                contents = conda.install(target, scratch, report, home=home, cuda=cuda, above=above)
            check(contents.executable)
            return contents

        return probe(installed(home) or install_once(home, fill, report), self.kind)


def sources_for(use: Use) -> list[Source]:
    if use == "rocm":  # Vulkan drives the same cards.
        return [Source("release", use), *sources_for("vulkan")]
    if use != "cpu":
        return [Source("release", use), Source("conda-forge", use)]
    # Debian's runs on any Linux, so it is used wherever a shared home already has it.
    release = [] if debian.is_debian() else [Source("release")]
    return [Source("debian"), *release, Source("conda-forge")]


def gpu_use() -> Use:
    """The build for this node's best GPU. With none it is CUDA, as for exporting to other nodes."""
    if sys.platform == "darwin":
        return "cpu"
    best = min(_gpus(), key=lambda gpu: (gpu.integrated, bool(gpu.problem)), default=None)
    return best.back_end if best and not best.integrated and best.back_end != "metal" else "cuda"


def require_usable_gpu() -> None:
    """Without one the official build can't be tried, and the node would keep its fallback."""
    gpus = _gpus()
    if gpus and all(gpu.obstacle for gpu in gpus):
        raise EngineError("\n".join(f"{gpu.name} cannot be used: {gpu.obstacle}" for gpu in gpus))


def _gpus() -> list[Gpu]:
    return [] if os.environ.get("CONDA_OVERRIDE_CUDA") else find_gpus(unhidden(os.environ))
