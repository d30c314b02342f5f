"""Finds a model's manifest in the folders where Ollama keeps its models."""

import difflib
import os
import socket
from pathlib import Path

from serve_app.config.paths import absolute
from serve_app.config.variables import variable
from serve_app.errors import ConfigError, DroverError, ModelError
from serve_app.store import disk
from serve_app.store.source import OllamaSource
from serve_app.store.verify import unreadable

SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")
"""Where the service that Ollama installs on Linux keeps them."""
_MOST_LISTED = 20


def find_manifest(source: OllamaSource) -> tuple[Path, Path]:
    """The first folder that has the model, and its manifest there."""
    named = variable("OLLAMA_MODELS")
    folders = [absolute(named)] if named else [absolute("~/.ollama/models"), SERVICE_FOLDER]
    faults = []
    for folder in dict.fromkeys(folders):
        try:
            if manifest := _in_any_case(folder / "manifests", source.parts):
                return folder, manifest
        except OSError as error:
            faults.append(explain_unreadable(Path(error.filename or folder), error))
    raise _not_found(source, folders, faults)


def explain_unreadable(path: Path, error: OSError) -> str:
    message = unreadable(path, error).message
    if isinstance(error, PermissionError) and path.is_relative_to(SERVICE_FOLDER):
        # The usual advice, to change the owner, would break the service.
        advice = "run `sudo usermod -aG ollama $USER` and log in again"
        return f"{message.rpartition('; ')[0]}; {advice}"
    return message


def in_the_cloud(source: OllamaSource, host: str) -> ConfigError:
    return ConfigError(
        f"{source} is a cloud model: it runs on {host}, and has no weights here. Name a model that "
        "`ollama list` shows with a size"
    )


def _in_any_case(folder: Path, parts: tuple[str, ...]) -> Path | None:
    """Ollama keeps the case that a name was first written in, and ignores it from then on."""
    if not parts:
        return folder
    try:
        names = [path.name for path in folder.iterdir() if path.name.lower() == parts[0].lower()]
    except (FileNotFoundError, NotADirectoryError):
        return None
    names.sort(key=lambda name: (name != parts[0], name))
    return next(filter(None, (_in_any_case(folder / name, parts[1:]) for name in names)), None)


def _not_found(source: OllamaSource, folders: list[Path], faults: list[str]) -> DroverError:
    if source.tag.lower().rpartition("-")[2] == "cloud":  # These need no manifest.
        return in_the_cloud(source, "Ollama's servers")
    if faults:
        return ModelError(f"cannot look for {source}: {'. '.join(faults)}")
    node = f"node {socket.gethostname()}"
    present = [f for f in folders if os.path.isdir(f / "manifests")]  # noqa: PTH112 - never raises
    if not present:
        return ModelError(
            f"{source}: {node} has no Ollama models in {' or '.join(map(str, folders))}. Run "
            f"`ollama pull {source.name}` there, or set OLLAMA_MODELS to the folder that holds "
            "`manifests` and `blobs`"
        )
    names = sorted({name for folder in present for name in _names(folder)})
    listed = ", ".join(difflib.get_close_matches(source.name, names, _MOST_LISTED, 0)) or "no model"
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ModelError(
        f"{source} is not in {' or '.join(map(str, present))} on {node}, where Ollama has "
        f"{listed}{more}. Name one that is there, or run `ollama pull {source.name}`"
    )


def _names(folder: Path) -> list[str]:
    top = folder / "manifests"
    paths = [top]
    for _ in ("host", "namespace", "model", "tag"):
        paths = [p for parent in paths for p in disk.children(parent) if p.name[0] != "."]
    return [OllamaSource(*path.relative_to(top).parts).name for path in paths]
