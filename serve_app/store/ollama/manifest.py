"""An Ollama manifest, and the blobs that it names."""

import socket
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field, TypeAdapter

from serve_app.errors import ModelError
from serve_app.store.ollama.folder import explain_unreadable, find_manifest
from serve_app.store.source import OllamaSource

T = TypeVar("T")


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=r"^sha256[:-][0-9a-fA-F]{64}$")
    size: int


class _Contents(BaseModel):
    config: _Layer
    layers: list[_Layer] | None = None


class ImageConfig(BaseModel):
    remote_host: str = ""
    renderer: str = ""


class Manifest:
    def __init__(self, source: OllamaSource) -> None:
        self._source = source
        self.folder, path = find_manifest(source)
        self._contents = self._json(path, _Contents)
        self.config = self._json(self._blob(self._contents.config, "config"), ImageConfig)

    def has(self, kind: str) -> bool:
        return bool(self._layers(kind))

    def blobs(self, kind: str) -> list[Path]:
        """The files of the layers of one kind, such as `model`. Each has its full length."""
        return [self._blob(layer, kind) for layer in self._layers(kind)]

    def text(self, kind: str) -> str:
        paths = self.blobs(kind)
        return self._read(paths[-1]).decode(errors="replace") if paths else ""

    def value(self, kind: str, shape: type[T]) -> T | None:
        paths = self.blobs(kind)
        return self._json(paths[-1], shape) if paths else None

    def _layers(self, kind: str) -> list[_Layer]:
        wanted = f"application/vnd.ollama.image.{kind}"
        return [layer for layer in self._contents.layers or () if layer.media_type == wanted]

    def _blob(self, layer: _Layer, kind: str) -> Path:
        path = self.folder / "blobs" / layer.digest.replace(":", "-")
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            raise self._damaged(f"its {kind} blob {path} is missing") from None
        except OSError as error:
            raise ModelError(explain_unreadable(path, error)) from None
        if size != layer.size:
            raise self._damaged(f"its {kind} blob {path} has {size:,} of {layer.size:,} bytes")
        return path

    def _json(self, path: Path, shape: type[T]) -> T:
        try:
            return TypeAdapter(shape).validate_json(self._read(path))
        except ValueError:
            raise self._damaged(f"{path} is damaged") from None

    def _read(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise ModelError(explain_unreadable(path, error)) from None

    def _damaged(self, fault: str) -> ModelError:
        # A pull alone would keep a blob that is there, whatever its length.
        name = self._source.name
        return ModelError(
            f"{self._source}: {fault} on node {socket.gethostname()}; run `ollama rm {name}`, and "
            "pull or create it again"
        )
