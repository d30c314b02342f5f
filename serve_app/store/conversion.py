"""Converts a safetensors model to GGUF once, and caches the result in DROVER_HOME."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from serve_app.errors import ConfigError, ModelError
from serve_app.store import choice, disk
from serve_app.store.convert import preflight
from serve_app.store.model_cache import CacheEntry, ModelCache, digest
from serve_app.store.request import FetchRequest, ModelFiles
from serve_app.store.verify import unreadable, verify_model

UNQUANTISED = ("F16", "BF16", "F32")
# What llama-quantize makes well without an importance matrix.
QUANTISED = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_K", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_K"),
    *("Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q3_K", "IQ3_M", "IQ3_S"),
    "Q2_K",
)


def is_convertible(names: Sequence[str]) -> bool:
    """Whether these files are a Transformers model with no GGUF of its own."""
    return "config.json" in names and not choice.candidates(names, "model")


def kind_of(tag: str | None) -> str:
    """The type that a source with this tag is converted to."""
    return (tag or "F16").upper().replace("FP", "F")


class Conversions:
    """The conversions of one folder or repository to one type."""

    def __init__(self, origin: str, tag: str | None, request: FetchRequest) -> None:
        self._origin, self._tag, self._request = origin, tag, request
        self._kind = kind_of(tag)
        self._cache = ModelCache.in_drover_home("converted")
        self._source_key = digest(origin if origin.startswith("/") else origin.lower(), self._kind)

    def entries(self) -> list[CacheEntry]:
        return [entry for entry in self._cache.entries(self._source_key) if entry.is_complete()]

    def stored(self, version: str, **facts: object) -> ModelFiles | None:
        entry = self._cache.acquire(self._source_key, self._request.locks, version=version, **facts)
        return self._found(entry.files[0]) if entry else None

    def current(self, version: str) -> ModelFiles | None:
        return self.stored(version, converter=preflight.CONVERTER_VERSION)

    def check_kind(self) -> None:
        if self._kind not in UNQUANTISED + QUANTISED:
            raise ConfigError(
                f"{self._origin} has no GGUF files, and Drover cannot convert it to {self._tag}. "
                f"The choices are: {', '.join(UNQUANTISED + QUANTISED)}"
            )

    def of_folder(self, folder: Path, names: list[str]) -> ModelFiles:
        used = preflight.metadata_files(names) + [n for n in names if n.endswith(".safetensors")]
        try:
            states = [(name, (folder / name).stat()) for name in sorted(set(used))]
        except OSError as error:
            raise unreadable(Path(error.filename), error) from None
        version = digest(*((name, s.st_size, s.st_mtime_ns) for name, s in states))

        def sources() -> tuple[Path, list[str]]:
            preflight.spec_for(folder)  # Refuses an unsupported model.
            return folder, preflight.weight_files(folder, names)

        return self.obtain(version, sources)

    def obtain(
        self, version: str, sources: Callable[[], tuple[Path, list[str]]], **facts: object
    ) -> ModelFiles:
        """Find or make a conversion. `sources` fetches the checkpoint and lists its weights."""
        if found := self.current(version):
            return found
        self._request.require_fetching(self._origin)
        self.check_kind()
        waiting = self._request.waiting(f"the conversion of {self._origin}")
        try:
            if folder := self._request.preview_folder:
                return self._preview(sources()[0], folder)
            with self._cache.building(digest(self._source_key, version), waiting) as scratch:
                return self.current(version) or self._make(scratch, version, *sources(), facts)
        except ModelError as error:
            if not (found := self.stored(version)):
                raise
            self._request.report(f"keeping an earlier release's conversion, since {error}")
            return found

    def _preview(self, checkpoint: Path, folder: Path) -> ModelFiles:
        from serve_app.store.convert.writer import write_header_only

        name = Path(self._origin).name
        target = folder / f"{name}-{self._kind}.gguf"
        write_header_only(checkpoint, target, name=name, kind=self._kind)
        return self._found(target)

    def _make(
        self, scratch: Path, version: str, folder: Path, names: list[str], facts: dict[str, object]
    ) -> ModelFiles:
        from serve_app.store.convert.writer import convert

        request, name = self._request, Path(self._origin).name
        target = scratch / f"{name}-{self._kind}.gguf"
        plain = target if self._kind in UNQUANTISED else scratch / "unquantised.gguf"
        # A lower bound: writing 32-bit weights as 16-bit halves their size.
        size = sum((folder / weights).stat().st_size for weights in names) // 2
        disk.require_space(scratch, size, f"converting {self._origin}")
        request.report(f"converting {self._origin} to {self._kind}")
        dtype: Any = self._kind if plain == target else "F16"
        with request.bar(f"converting {name}", None, unit=" tensors") as update:
            convert(folder, plain, name=name, dtype=dtype, on_tensor=update)
        if plain != target:
            request.quantize(plain, target, self._kind)
            plain.unlink()
        verify_model(target, "model")
        facts = {**facts, "version": version, "converter": preflight.CONVERTER_VERSION}
        source = f"{self._origin}:{self._kind}"
        entry = self._cache.publish([target], self._source_key, source, request.locks, **facts)
        return self._found(entry.files[0])

    def _found(self, weights: Path) -> ModelFiles:
        if not self._tag:
            self._request.report(
                f"{self._origin} has no GGUF files: using F16; a tag such as :Q8_0 makes it smaller"
            )
        return self._request.verified(weights)
