"""Lists and prunes what Drover stores. Models in the Hugging Face cache are left alone."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from serve_app.store import disk
from serve_app.store.hub_cache import OWN_FOLDER, cache_root
from serve_app.store.lease import is_abandoned
from serve_app.store.model_cache import CacheEntry, ModelCache
from serve_app.store.staging import staging_cache

Kind = Literal["converted", "downloaded", "staged", "leftover"]


@dataclass(frozen=True)
class StoredItem:
    kind: Kind
    source: str
    """Where it came from, without credentials; empty for a leftover."""
    path: Path
    size_bytes: int
    last_used: float
    """Seconds since the epoch."""
    in_use: bool


def list_store(staging_dirs: Iterable[str | Path] = ()) -> list[StoredItem]:
    """Everything in DROVER_HOME and these staging folders, and Drover's own killed downloads."""
    caches: list[tuple[Kind, ModelCache]] = [
        ("converted", ModelCache.in_drover_home("converted")),
        ("downloaded", ModelCache.in_drover_home("downloaded")),
    ]
    caches += [("staged", cache) for cache in dict.fromkeys(map(staging_cache, staging_dirs))]
    items = [
        StoredItem(kind, entry.source, entry.folder, entry.size, entry.last_used(), entry.in_use())
        for kind, cache in caches
        for entry in cache.entries()
    ]
    folders = [folder for _, cache in caches for folder in (cache.folder, cache.work)]
    folders += [repo / OWN_FOLDER / "work" for repo in disk.children(cache_root())]
    return items + [item for folder in folders for item in _leftovers(folder)]


def prune_store(
    staging_dirs: Iterable[str | Path] = (),
    *,
    unused_for_s: float = 0,
    dry_run: bool = False,
) -> list[StoredItem]:
    """Remove leftovers, and models idle for `unused_for_s`. Returns the removed items."""
    cutoff = time.time() - unused_for_s
    items = [
        item
        for item in list_store(staging_dirs)
        if not item.in_use
        and (item.kind == "leftover" or not unused_for_s or item.last_used < cutoff)
    ]
    return [item for item in items if dry_run or remove_item(item)]


def remove_item(item: StoredItem) -> bool:
    """False if it has come into use since it was listed, or is not this user's to remove."""
    if item.kind != "leftover":
        entry = CacheEntry.read(item.path)
        return entry is not None and entry.remove()
    with suppress(OSError):
        if is_abandoned(item.path):
            disk.discard(item.path)
            return True
    return False


def _leftovers(folder: Path) -> Iterator[StoredItem]:
    for path in filter(is_abandoned, disk.children(folder)):
        with suppress(OSError):
            files = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
            size = sum(file.lstat().st_size for file in files)
            yield StoredItem("leftover", "", path, size, path.stat().st_mtime, in_use=False)
