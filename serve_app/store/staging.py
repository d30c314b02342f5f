"""Copies of models on node-local disk, under a size cap."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from serve_app.config.model import Staging
from serve_app.config.paths import absolute
from serve_app.config.units import human
from serve_app.errors import ModelError
from serve_app.store import disk
from serve_app.store.hub import pin_key
from serve_app.store.model_cache import MANIFEST, CacheEntry, ModelCache, digest
from serve_app.store.remote import identity
from serve_app.store.request import FetchRequest, ModelFiles
from serve_app.store.source import HubSource, LocalSource, OllamaSource, RemoteSource, Source

ORIGIN_TIMEOUT_S = 3.0
_CHUNK = 8 * 2**20

Find = Callable[[FetchRequest], ModelFiles]


def staging_cache(folder: str | Path) -> ModelCache:
    path = absolute(folder)
    return ModelCache(path, path, "`staging.dir`")


class StagingFolder:
    def __init__(self, settings: Staging) -> None:
        self._cache, self._cap = staging_cache(settings.dir), settings.max_size

    def has(self, file: Path) -> bool:
        return file.parent.parent == self._cache.folder and file.with_name(MANIFEST).exists()

    def get(self, source: Source, request: FetchRequest, find: Find) -> ModelFiles:
        """The local copy if one exists or can be made, else the origin itself."""
        source_key = digest(_name(source), request.role, request.with_projector)
        with ExitStack() as origin_locks:
            at_origin = replace(request, locks=origin_locks)
            origin = None
            if not request.refresh and self._cache.entries(source_key):
                try:
                    origin = _find_cached(find, at_origin)
                except ModelError as error:
                    if entry := self._last_copy(source, source_key, request):
                        request.report(f"using the staged copy of {source}, since {error}")
                        return _found(entry, request)
            origin = origin or find(at_origin)
            if not request.preview_folder:
                try:
                    entry = self._copy_of(origin, str(source), source_key, request)
                    return replace(_found(entry, request), modelfile=origin.modelfile)
                except (ModelError, OSError) as error:
                    request.report(f"not staging {source}: {error}")
            request.locks.push(origin_locks.pop_all())
            return origin

    def _last_copy(
        self, source: Source, source_key: str, request: FetchRequest
    ) -> CacheEntry | None:
        entry = self._cache.acquire(source_key, request.locks)
        if entry and request.pins is not None and isinstance(source, HubSource):
            commit = request.pins.claim(pin_key(source), str(entry.facts.get("commit")))
            return self._cache.acquire(source_key, request.locks, commit=commit)
        return entry

    def _copy_of(
        self, origin: ModelFiles, source: str, source_key: str, request: FetchRequest
    ) -> CacheEntry:
        cache, version = self._cache, _version(origin)
        if entry := cache.acquire(source_key, request.locks, version=version):
            return entry
        size = sum(file.size for file in origin.shards + origin.projector)
        # One copy at a time on a node, so that two of them cannot both count on the same space.
        with cache.building("staging", request.waiting("another model's staging")) as scratch:
            if entry := cache.acquire(source_key, request.locks, version=version):
                return entry
            self._evict_for(size)
            disk.require_space(scratch, size, "the copy")
            request.report(f"staging {source} ({human(size)}) in {cache.folder}")
            copies = [_copy(file, scratch, request) for file in origin.files]
            if _version(origin) != version:
                raise ModelError("it changed while it was being copied")
            projector = origin.projector[0].path.name if origin.projector else None
            facts = {
                "version": version,
                "commit": origin.commit,
                "projector": projector,
                "has_adapter": origin.has_adapter,
            }
            return cache.publish(copies, source_key, source, request.locks, **facts)

    def _evict_for(self, size: int) -> None:
        entries = sorted(self._cache.entries(), key=CacheEntry.last_used)
        idle = [entry for entry in entries if not entry.in_use()]
        excess = sum(entry.size for entry in entries) + size - self._cap
        if excess <= sum(entry.size for entry in idle):  # else nothing is gained by evicting
            for entry in idle:
                if excess > 0 and entry.remove():
                    excess -= entry.size
        if excess > 0:
            busy = sum(entry.size for entry in entries if entry not in idle)
            raise ModelError(
                f"it takes {human(size)}, models in use take {human(busy)}, and "
                f"`staging.max_size` is {human(self._cap)}"
            )


def _find_cached(find: Find, request: FetchRequest) -> ModelFiles:
    """Look up the origin's cached files, in a thread, since a stalled mount may never answer."""
    answer, locks = Future[ModelFiles](), ExitStack()

    def ask() -> None:
        try:
            answer.set_result(find(replace(request, locks=locks, cached_only=True)))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, name="look-at-origin", daemon=True).start()
    if not wait([answer], ORIGIN_TIMEOUT_S).done:
        answer.add_done_callback(lambda _: locks.close())
        raise ModelError(f"its origin gave no answer in {ORIGIN_TIMEOUT_S:g} s")
    with locks:  # They are released here only if the lookup failed.
        found = answer.result()
        request.locks.push(locks.pop_all())
    return found


def _found(entry: CacheEntry, request: FetchRequest) -> ModelFiles:
    with suppress(OSError):
        os.utime(entry.folder / MANIFEST)  # Eviction goes by this time.
    projector = entry.facts.get("projector")
    files = request.verified(entry.files[0], entry.folder / projector if projector else None)
    return replace(files, has_adapter=bool(entry.facts.get("has_adapter")))


def _name(source: Source) -> object:
    if isinstance(source, RemoteSource):
        return identity(source)
    if isinstance(source, OllamaSource):
        return str(source).lower()
    # The repr ends up in folder names, so renaming HubSource or its fields orphans staged copies.
    return (absolute(source.path), source.tag) if isinstance(source, LocalSource) else repr(source)


def _version(origin: ModelFiles) -> str:
    states = [(file.name, file.stat()) for file in origin.files]
    version = digest(origin.commit, *((name, s.st_size, s.st_mtime_ns) for name, s in states))
    return f"{version}+adapter" if origin.has_adapter else version


def _copy(file: Path, folder: Path, request: FetchRequest) -> Path:
    size, copy = file.stat().st_size, folder / file.name
    with (
        file.open("rb") as reader,
        copy.open("wb") as writer,
        request.bar(f"staging {file.name}", size) as update,
    ):
        while chunk := reader.read(_CHUNK):
            writer.write(chunk)
            update(writer.tell(), size)
    return copy
