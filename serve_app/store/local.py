"""A file or folder on this node or on a shared mount."""

import os
import stat
from pathlib import Path

from serve_app.config.paths import absolute
from serve_app.errors import ModelError
from serve_app.store import choice, disk
from serve_app.store.conversion import Conversions, is_convertible
from serve_app.store.model_cache import CacheEntry
from serve_app.store.request import FetchRequest, ModelFiles
from serve_app.store.source import LocalSource
from serve_app.store.verify import unreadable


def local_path(source: LocalSource) -> tuple[Path, str | None]:
    """The path and the tag. What looks like a tag may be the end of a name."""
    if source.tag and os.path.lexists(literal := absolute(str(source))):
        return literal, None
    return absolute(source.path), source.tag


def find_local(source: LocalSource, request: FetchRequest) -> ModelFiles:
    path, tag = local_path(source)
    try:
        names = disk.files_under(path) if stat.S_ISDIR(path.stat().st_mode) else None
    except OSError as error:
        relative = not source.path.startswith(("/", "~")) and isinstance(error, FileNotFoundError)
        hint = f". {source.path} is a relative path; write an absolute one" if relative else ""
        raise ModelError(f"{unreadable(path, error)}{hint}") from None
    if names is None:
        beside = [file.name for file in disk.children(path.parent)]
        return _found(path.parent, path.name, beside, request)
    if request.role == "model" and is_convertible(names):
        return Conversions(str(path), tag, request).of_folder(path, names)
    name = choice.choose(names, tag, request.role, source)
    request.report(f"{source}: chose {name}")
    return _found(path, name, names, request)


def _found(folder: Path, name: str, names: list[str], request: FetchRequest) -> ModelFiles:
    if entry := CacheEntry.read((folder / name).parent):  # a path that `drover pull` printed
        entry.lock(request.locks)
    projector = None
    if request.with_projector:
        projector = choice.projector_for(name, names, one_model=False)
        if not projector and choice.candidates(names, "projector"):
            request.report(f"no projector in {folder} is named for {name}; set `mmproj` to use one")
    return request.verified(folder / name, folder / projector if projector else None)
