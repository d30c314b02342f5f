"""One repository's folder in the Hugging Face cache, read without importing huggingface_hub."""

import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from serve_app.config.paths import absolute
from serve_app.store import disk

OWN_FOLDER = "drover"
"""Inside a repository's folder: Drover's file lists, and its downloads in progress."""


def cache_root() -> Path:
    """The folder that huggingface_hub would use. It reads the environment only on import."""
    get = os.environ.get
    home = get("HF_HOME") or f"{get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    root = get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return absolute(os.path.expandvars(root))


def is_commit(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", text) is not None


class RepoCache:
    def __init__(self, repo: str) -> None:
        self.root = cache_root()
        name = f"models--{repo.replace('/', '--')}"
        # The Hub ignores case, and RunPod writes the folder in lower case.
        found = [f for f in disk.children(self.root) if f.name.lower() == name.lower()]
        self._folders = sorted(found, key=lambda f: f.name != name) or [self.root / name]
        self.folder = self._folders[0]
        self.work = self.folder / OWN_FOLDER / "work"

    def ref(self, revision: str) -> str | None:
        for folder in self._folders:
            with suppress(OSError, ValueError):
                if is_commit(commit := (folder / "refs" / revision).read_text().strip()):
                    return commit
        return None

    def commits(self) -> dict[str, float]:
        """Each snapshot's commit, with the time it last changed."""
        found = {}
        for folder in self._folders:
            for snapshot in disk.children(folder / "snapshots"):
                with suppress(OSError):
                    found[snapshot.name] = snapshot.stat().st_mtime
        return found

    def snapshots(self, commit: str) -> dict[Path, list[str]]:
        """The files that are here for a commit, under each spelling of the folder."""
        found = {}
        for snapshot in (folder / "snapshots" / commit for folder in self._folders):
            with suppress(OSError):
                found[snapshot] = disk.files_under(snapshot)
        return found

    def snapshot(self, commit: str) -> Path:
        """Where this commit's downloads go."""
        return next(iter(self.snapshots(commit)), self.folder / "snapshots" / commit)

    def listing(self, commit: str) -> list[str] | None:
        """All the commit's files, downloaded or not, if Drover has ever asked the Hub."""
        return self._listed(commit, "files")

    def fetched_as(self, commit: str) -> list[str] | None:
        """The revisions that Drover has resolved to this commit."""
        return self._listed(commit, "revisions")

    def remember(self, commit: str, revision: str, names: list[str]) -> None:
        """Store a commit's file list. Errors are ignored, so that a read-only cache works."""
        revisions = sorted({revision, *(self.fetched_as(commit) or ())})
        if (self.fetched_as(commit), self.listing(commit)) != (revisions, names):
            with suppress(OSError):
                disk.make_folder(self.root, self.snapshot(commit))
                disk.make_folder(self.root, self._record(commit).parent)
                disk.write_record(self._record(commit), {"revisions": revisions, "files": names})

    def set_ref(self, revision: str, commit: str) -> None:
        path = self.folder / "refs" / revision
        disk.make_folder(self.root, self.snapshot(commit))
        disk.make_folder(self.root, path.parent)
        disk.write_text(path, commit)

    def blob(self, etag: str) -> Path:
        return disk.make_folder(self.root, self.folder / "blobs") / etag

    def link(self, blob: Path, file: Path) -> None:
        """Link a blob into a snapshot atomically."""
        draft = disk.make_folder(self.root, file.parent) / f".{uuid.uuid4().hex}.tmp"
        try:
            draft.symlink_to(os.path.relpath(blob, file.parent))
        except OSError:  # SMB shares and some bucket mounts have no links
            shutil.move(blob, draft)
        draft.replace(file)

    def _record(self, commit: str) -> Path:
        return self.folder / OWN_FOLDER / "listings" / f"{commit}.json"

    def _listed(self, commit: str, key: str) -> list[str] | None:
        value = (disk.read_record(self._record(commit)) or {}).get(key)
        return [str(item) for item in value] if isinstance(value, list) else None
