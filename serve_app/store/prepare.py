"""From a model's config to verified files on this node. Everything here blocks."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from serve_app.config.bundle import active_bundle
from serve_app.config.model import ModelConfig
from serve_app.errors import ConfigError
from serve_app.store.bundled import find_bundled, missing_parts
from serve_app.store.gguf_file import GgufFile
from serve_app.store.header import Header, header_of
from serve_app.store.hub import HubResolver
from serve_app.store.local import find_local
from serve_app.store.ollama.find import find_ollama
from serve_app.store.ollama.modelfile import modelfile_notes
from serve_app.store.parts import ModelPart, parts_of
from serve_app.store.remote import find_remote
from serve_app.store.request import FetchRequest, ModelFiles, Pins, Progress, offline_switch, silent
from serve_app.store.source import HubSource, LocalSource, OllamaSource, Source
from serve_app.store.staging import StagingFolder
from serve_app.store.verify import unreadable

_SAMPLE = 2048


@dataclass(frozen=True)
class PreparedModel:
    weights: Path
    """The first shard. Symlinks are not resolved: llama.cpp finds the other shards by name."""
    mmproj: Path | None
    draft: Path | None
    loras: tuple[Path, ...]
    header: Header
    size_bytes: int
    draft_header: Header | None
    staged: bool
    """Whether every file is a copy in the staging folder."""
    content: tuple[GgufFile, ...] = field(repr=False)
    """The files that decide what the model computes: all but the draft."""
    found: Mapping[ModelPart, ModelFiles] = field(repr=False)
    """The files of each source."""
    notes: tuple[str, ...] = ()
    """What its user should know, such as the settings of an Ollama model that are not applied."""
    locks: ExitStack = field(default_factory=ExitStack, repr=False)

    @cached_property
    def content_id(self) -> str:
        """A digest of each header and of the start, middle and end of every tensor.

        It costs a seek or two for each tensor, so it is read on first use.
        """
        digest = hashlib.sha256()
        for file in self.content:
            try:
                with file.path.open("rb") as handle:
                    digest.update(handle.read(file.data_start))
                    for _, offset, size in file.tensors:
                        length, start = min(size, _SAMPLE), file.data_start + offset
                        for at in (0, (size - length) // 2, size - length):
                            digest.update(os.pread(handle.fileno(), length, start + at))
            except OSError as error:
                raise unreadable(file.path, error) from None
        return digest.hexdigest()[:32]

    def release(self) -> None:
        """Allow the files to be evicted or pruned."""
        self.locks.close()


def prepare(
    config: ModelConfig,
    *,
    quantize: Callable[[Path, Path, str], None],
    pins: Pins | None = None,
    refresh: bool = False,
    progress: Progress = False,
    report: Callable[[str], None] = silent,
) -> PreparedModel:
    """Find, fetch, convert, stage and verify all that the model needs.

    `refresh` asks the source for its newest version; otherwise what is cached is used. While
    DROVER_BUNDLE is set, that bundle is the only source.
    """
    if refresh and (switch := offline_switch()):
        report(f"{switch} is set: not looking for a newer version")
        refresh = False
    request = FetchRequest(
        quantize=quantize, pins=pins, refresh=refresh, progress=progress, report=report
    )
    return gather(config, request)


def gather(config: ModelConfig, common: FetchRequest) -> PreparedModel:
    """Get every part of the model. Each is requested as `common` is, but in its own role."""
    parts = parts_of(config)  # Every source is parsed before the first download starts.
    bundle = active_bundle()
    if bundle and (missing := missing_parts(bundle, parts.all)):
        raise bundle.lacks(missing)
    staging = StagingFolder(config.staging) if config.staging else None
    found: dict[ModelPart, ModelFiles] = {}

    with common.locks as locks:

        def get(part: ModelPart) -> ModelFiles:
            request = replace(common, role=part.role, with_projector=part.with_projector)
            if common.preview_folder:  # Two sources may have files of the same name.
                own = tempfile.mkdtemp(dir=common.preview_folder)
                request = replace(request, preview_folder=Path(own))
            find = partial(find_bundled, bundle, part) if bundle else partial(_find, part.source)
            found[part] = staging.get(part.source, request, find) if staging else find(request)
            return found[part]

        model = get(parts.model)
        if model.projector:
            name = model.projector[0].path.name
            common.report(f"using the projector {name}; `mmproj: false` drops it")
        projector = get(parts.projector).shards if parts.projector else model.projector
        draft = get(parts.draft).shards if parts.draft else ()
        adapters, own_adapter = parts.loras, ModelPart(parts.model.source, "adapter")
        if model.has_adapter and own_adapter not in adapters:
            adapters = (own_adapter, *adapters)
        loras = [get(part).shards for part in adapters]

        header, notes = header_of(model.shards), []
        if model.modelfile and (config.task or header.task) == "generate":
            notes = modelfile_notes(model.modelfile, model.shards[0], config)
        for lora in loras:
            if (architecture := header_of(lora).architecture) != header.architecture:
                raise ConfigError(
                    f"the adapter {lora[0].path} is for {architecture} models, and "
                    f"{parts.model.source} is {header.architecture}; use the model that it was "
                    "trained on"
                )
        content = (*model.shards, *projector, *(file for lora in loras for file in lora))
        sizes = {file.path: file.size for file in (*content, *draft)}
        prepared = PreparedModel(
            weights=model.shards[0].path,
            mmproj=projector[0].path if projector else None,
            draft=draft[0].path if draft else None,
            loras=tuple(lora[0].path for lora in loras),
            header=header,
            size_bytes=sum(sizes.values()),
            draft_header=header_of(draft) if draft else None,
            staged=staging is not None and all(map(staging.has, sizes)),
            content=content,
            found=found,
            notes=tuple(notes),
        )
        prepared.locks.push(locks.pop_all())
        return prepared


def _find(source: Source, request: FetchRequest) -> ModelFiles:
    if isinstance(source, LocalSource):
        return find_local(source, request)
    if isinstance(source, HubSource):
        return HubResolver(source, request).find()
    if isinstance(source, OllamaSource):
        return find_ollama(source, request)
    return find_remote(source, request)
