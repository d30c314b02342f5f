"""Finds models in a bundle, by the sources written in the config that it was exported from."""

from collections.abc import Iterable
from dataclasses import replace

from serve_app.config.bundle import Bundle
from serve_app.errors import ModelError
from serve_app.store.parts import ModelPart
from serve_app.store.remote import identity
from serve_app.store.request import FetchRequest, ModelFiles
from serve_app.store.source import HubSource, OllamaSource, RemoteSource


def bundle_key(part: ModelPart) -> str:
    """A stored key of the manifest. It is the same on every machine, and holds no credentials."""
    source = part.source
    if isinstance(source, HubSource):
        where = f"{source.repo.lower()}/{source.path}:{(source.tag or '').upper()}"
        name = f"hub {where}@{source.revision or 'main'}"
    elif isinstance(source, RemoteSource):
        name = f"url {identity(source)}"
    elif isinstance(source, OllamaSource):
        name = f"ollama {source.name.lower()}"
    else:
        name = f"path {source}"
    return f"{part.role}{'+projector' if part.with_projector else ''} {name}"


def missing_parts(bundle: Bundle, parts: Iterable[ModelPart]) -> list[str]:
    """A description of each part that the bundle does not contain."""
    return [_described(part) for part in parts if bundle_key(part) not in bundle.manifest.models]


def find_bundled(bundle: Bundle, part: ModelPart, request: FetchRequest) -> ModelFiles:
    model = bundle.manifest.models[bundle_key(part)]
    if faults := list(bundle.damage([*model.shards, *model.projector])):
        raise ModelError(f"{'; '.join(faults)}; copy the bundle again")
    projector = bundle.folder / model.projector[0] if model.projector else None
    files = request.verified(bundle.folder / model.shards[0], projector, model.commit)
    if isinstance(part.source, OllamaSource):
        adapter = bundle_key(ModelPart(part.source, "adapter"))
        return replace(files, has_adapter=adapter in bundle.manifest.models)
    return files


def _described(part: ModelPart) -> str:
    revision = part.source.revision if isinstance(part.source, HubSource) else None
    return f"the {part.role} {part.source}" + (f" at revision {revision}" if revision else "")
