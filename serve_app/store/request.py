"""The input and the result of a fetch, shared by all kinds of source."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from serve_app.config.home import offline
from serve_app.errors import ModelError
from serve_app.store.choice import Role
from serve_app.store.ollama.modelfile import Modelfile
from serve_app.store.verify import Shards, verify_model

UpdateProgress = Callable[[int, int | None], None]
"""Called with the amount done and the total."""
Progress = bool | Callable[[str, int, int], None]
"""Whether to draw bars, or what takes each one's label, amount done and total in their place."""


def silent(text: str) -> None:
    """A `report` that tells no one."""


class Pins(Protocol):
    """The commits that all replicas of one deployed config agree on."""

    def get(self, key: str) -> str | None: ...

    def claim(self, key: str, commit: str) -> str:
        """Set the key unless it is set, atomically, and return the commit that it then has."""
        ...


@dataclass(frozen=True)
class ModelFiles:
    """Verified files on this node."""

    shards: Shards
    projector: Shards = ()
    commit: str | None = None
    has_adapter: bool = False
    """Whether the same source holds an adapter that belongs to these weights."""
    modelfile: Modelfile | None = None
    """Known only while Ollama's folder is at hand: copies do not keep it."""

    @property
    def files(self) -> list[Path]:
        return [file.path for file in self.shards + self.projector]


@dataclass(frozen=True)
class FetchRequest:
    role: Role = "model"
    with_projector: bool = False
    quantize: Callable[[Path, Path, str], None] = lambda *_: None
    """A preview needs none."""
    pins: Pins | None = None
    refresh: bool = False
    progress: Progress = False
    report: Callable[[str], None] = silent
    locks: ExitStack = field(default_factory=ExitStack)
    """File locks that keep cached models from being removed until the stack closes."""
    cached_only: bool = False
    """Find what is ready, but download and convert nothing."""
    preview_folder: Path | None = None
    """If set, what is not ready becomes a header-only file here, and no cache is written to."""

    def verified(
        self, weights: Path, projector: Path | None = None, commit: str | None = None
    ) -> ModelFiles:
        shards = verify_model(weights, self.role)
        return ModelFiles(shards, verify_model(projector, "projector") if projector else (), commit)

    def require_fetching(self, what: object) -> None:
        if self.cached_only:
            raise ModelError(f"{what} is not ready on this node")

    def waiting(self, what: str) -> Callable[[str], None]:
        return lambda host: self.report(f"waiting for {what} on {host}")

    @contextmanager
    def bar(self, label: str, total: int | None, unit: str = "B") -> Iterator[UpdateProgress]:
        """A function that moves a progress bar, if bars were asked for."""
        if not self.progress:
            yield lambda done, total: None
            return
        with bar_class(self.progress)(
            desc=label, total=total, unit=unit, unit_scale=unit == "B"
        ) as bar:

            def update(done: int, total: int | None) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield update


def bar_class(progress: Progress) -> Any:
    """huggingface_hub's tqdm class, so that all bars look alike."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            own = {"file": io.StringIO()} if callable(progress) else {}
            super().__init__(*args, **{**kwargs, **own, "disable": not progress})  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **kwargs: Any) -> Any:
            if callable(progress):
                return progress(self.desc.removesuffix(": "), int(self.n), int(self.total or 0))
            return super().display(*args, **kwargs)

    return Bar


def offline_switch() -> str | None:
    """The variable that forbids the network, if one is set."""
    if offline():
        return "DROVER_OFFLINE"
    value = os.environ.get("HF_HUB_OFFLINE", "").strip().lower()
    return "HF_HUB_OFFLINE" if value in {"1", "true", "yes", "on"} else None


def require_network(missing: str) -> None:
    if switch := offline_switch():
        raise ModelError(
            f"{missing}, and {switch} forbids a download. Run `drover pull` with a network and "
            f"copy the cache here, or unset {switch}"
        )
