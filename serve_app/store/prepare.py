"""From a model's config to verified files on this node. Everything here blocks."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from serve_app.config.model import ModelConfig
from serve_app.errors import ConfigError
from serve_app.store.choice import Role
from serve_app.store.header import header_of
from serve_app.store.hub import find_on_hub
from serve_app.store.local import find_local
from serve_app.store.prepared import PreparedModel
from serve_app.store.remote import find_remote
from serve_app.store.request import Found, Pins, Request, offline_switch
from serve_app.store.source import HubSource, LocalSource, Source, parse_source
from serve_app.store.staging import Stage

__all__ = ["Pins", "PreparedModel", "prepare"]


def prepare(
    config: ModelConfig,
    *,
    quantize: Callable[[Path, Path, str], None],
    pins: Pins | None = None,
    refresh: bool = False,
    progress: bool = False,
    report: Callable[[str], None] | None = None,
) -> PreparedModel:
    """Find, fetch, convert, stage and verify all that the model needs.

    `refresh` asks the source for its newest version; otherwise what is cached is used.
    """
    report = report or (lambda _: None)
    if refresh and (switch := offline_switch()):
        report(f"{switch} is set: not looking for a newer version")
        refresh = False
    main = parse_source(config.source, config.revision)
    # Every source is parsed before the first download starts.
    mmproj_source = _extra(config.mmproj, main) if config.mmproj else None
    draft_source = _extra(config.draft, main) if config.draft else None
    lora_sources = [_extra(text, main) for text in config.lora]
    stage = Stage(config.staging) if config.staging else None

    with ExitStack() as holds:

        def get(source: Source, role: Role, with_projector: bool = False) -> Found:
            request = Request(
                role, with_projector, quantize, pins, refresh, progress, report, holds
            )
            find = partial(_find, source)
            return stage.get(source, request, find) if stage else find(request)

        model = get(main, "model", config.mmproj is None)
        if model.projector:
            report(f"using the projector {model.projector[0].path.name}; `mmproj: false` drops it")
        projector = get(mmproj_source, "projector").shards if mmproj_source else model.projector
        draft = get(draft_source, "model").shards if draft_source else ()
        loras = [get(source, "adapter").shards for source in lora_sources]

        header = header_of(model.shards)
        for lora in loras:
            if (architecture := header_of(lora).architecture) != header.architecture:
                raise ConfigError(
                    f"the adapter {lora[0].path} is for {architecture} models, and {main} is "
                    f"{header.architecture}; use the model that it was trained on"
                )
        content = (*model.shards, *projector, *(file for lora in loras for file in lora))
        sizes = {file.path: file.size for file in (*content, *draft)}
        prepared = PreparedModel(
            weights=model.shards[0].path,
            mmproj=projector[0].path if projector else None,
            draft=draft[0].path if draft else None,
            loras=tuple(lora[0].path for lora in loras),
            files=tuple(sizes),
            header=header,
            size_bytes=sum(sizes.values()),
            draft_header=header_of(draft) if draft else None,
            staged=stage is not None and all(map(stage.has, sizes)),
            content=content,
        )
        if config.kv_store:
            _ = prepared.content_id  # read here, where blocking is expected
        prepared.holds.push(holds.pop_all())
        return prepared


def _extra(text: str, main: Source) -> Source:
    """A projector, draft or adapter in the model's own repository shares its revision."""
    source = parse_source(text)
    if (
        isinstance(source, HubSource)
        and isinstance(main, HubSource)
        and source.repo.lower() == main.repo.lower()
    ):
        return replace(source, revision=source.revision or main.revision)
    return source


def _find(source: Source, request: Request) -> Found:
    if isinstance(source, LocalSource):
        return find_local(source, request)
    if isinstance(source, HubSource):
        return find_on_hub(source, request)
    return find_remote(source, request)
