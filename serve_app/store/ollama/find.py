"""From the name of an Ollama model to its verified files, where Ollama put them."""

from dataclasses import replace
from typing import Any

from serve_app.errors import ConfigError
from serve_app.store.ollama.folder import in_the_cloud
from serve_app.store.ollama.layouts import ollama_only
from serve_app.store.ollama.manifest import Manifest
from serve_app.store.ollama.modelfile import Modelfile
from serve_app.store.request import FetchRequest, ModelFiles
from serve_app.store.source import OllamaSource

_INSTEAD = "Use a GGUF of this model from Hugging Face instead, as org/repo:QUANT"


def find_ollama(source: OllamaSource, request: FetchRequest) -> ModelFiles:
    manifest = Manifest(source)
    if manifest.config.remote_host:
        raise in_the_cloud(source, manifest.config.remote_host)
    if manifest.has("tensor"):
        raise ConfigError(f"{source} is stored as separate tensors, not as GGUF. {_INSTEAD}")
    if not (blobs := manifest.blobs(request.role)):
        raise ConfigError(f"{source} has no {request.role} layer; name a source that has one")
    # Of several projectors, Ollama too uses the first.
    if len(blobs) > 1 and request.role != "projector":
        raise ConfigError(
            f"{source} has {len(blobs)} {request.role} layers, and Drover can load only one; name "
            "the files that it was created from instead"
        )
    request.report(f"{source}: found its {request.role} in {manifest.folder}")
    if request.role != "model":
        return request.verified(blobs[0])

    projectors = manifest.blobs("projector") if request.with_projector else []
    files = request.verified(blobs[0], next(iter(projectors), None))
    if reason := ollama_only(files.shards[0]):
        raise ConfigError(f"{source} is in a layout that only Ollama runs: {reason}. {_INSTEAD}")
    return replace(files, has_adapter=manifest.has("adapter"), modelfile=_modelfile(manifest))


def _modelfile(manifest: Manifest) -> Modelfile:
    return Modelfile(
        template=manifest.text("template") or manifest.text("prompt"),
        renderer=manifest.config.renderer,
        has_system=bool(manifest.text("system").strip()),
        has_messages=bool(manifest.value("messages", list[Any])),
        parameters=manifest.value("params", dict[str, Any]) or {},
    )
