"""Resolves a Hub source to a commit and its files, from the cache whenever possible."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from serve_app.errors import ConfigError, DroverError, ModelError
from serve_app.store import choice, disk
from serve_app.store.conversion import Conversions, is_convertible
from serve_app.store.convert import preflight
from serve_app.store.hub_cache import RepoCache, is_commit
from serve_app.store.request import FetchRequest, ModelFiles, offline_switch, require_network
from serve_app.store.source import HubSource, is_gguf
from serve_app.store.verify import verify_file

if TYPE_CHECKING:
    from serve_app.store.hub_client import HubClient


def pin_key(source: HubSource) -> str:
    return f"{source.repo.lower()}@{source.revision or 'main'}"


def weights_in(source: HubSource, names: list[str], role: choice.Role) -> str:
    """The file, or first shard, that the source means among a repository's files."""
    if not is_gguf(source.path):
        inside = [n for n in names if not source.path or n.startswith(f"{source.path}/")]
        return choice.choose(inside, source.tag, role, source)
    weights = choice.shards(source.path)[0]
    if set(choice.shards(weights)).isdisjoint(names):
        offered = ", ".join(choice.candidates(names, role)[:40]) or "none"
        raise ModelError(f"{source} does not exist. The choices are: {offered}", code=choice.ABSENT)
    return weights


class HubResolver:
    def __init__(self, source: HubSource, request: FetchRequest) -> None:
        self.source, self.request = source, request
        self.revision = source.revision or "main"
        self.cache = RepoCache(source.repo)
        self.may_convert = request.role == "model" and not source.path
        self.conversions = Conversions(source.repo, source.tag, request)
        self.listings: dict[str, list[str]] = {}
        self.cache_problem: str | None = None  # why the best cached snapshot was unusable

    def find(self) -> ModelFiles:
        try:
            return self._find()
        except ModelError as error:
            if self.cache_problem and self.cache_problem not in error.message:
                error.args = (f"{error}. In the cache, {self.cache_problem}",)
                error.message = error.args[0]
            raise

    def _find(self) -> ModelFiles:
        pins, key = self.request.pins, pin_key(self.source)
        pinned = self.revision if is_commit(self.revision) else None
        if pins is not None and not pinned:
            pinned = pins.get(key)
        commit, found = (pinned, None) if pinned else self._best_commit()
        if pins is not None and not pinned and (winner := pins.claim(key, commit)) != commit:
            commit, found = winner, None
        if not found and not self.request.refresh:
            found = self._stored(commit)
        found = found or self._build(commit)
        if (commit in self.listings or self.request.refresh) and not self.request.preview_folder:
            self._record(commit)
        return replace(found, commit=commit)

    def _best_commit(self) -> tuple[str, ModelFiles | None]:
        if not self.request.refresh:
            for commit in self._cached_commits():
                if (found := self._stored(commit)) or self._can_convert(commit):
                    return commit, found
            if (known := self.cache.ref(self.revision)) and self._keeps_commit(known):
                return known, None
        commit, names = self._query_hub(self.revision)
        self._check(names)  # before pinning, so that a later fix to the repository is picked up
        return commit, None

    def _keeps_commit(self, commit: str) -> bool:
        """Whether to stay at a branch's cached commit, which normally only `drover pull` moves.

        False if main's cached commit has left the Hub or lacks the file.
        """
        try:
            remembered = self.cache.listing(commit) if offline_switch() else None
            self._check(remembered or self._query_hub(commit)[1])
        except ModelError as error:
            if error.code != choice.ABSENT or self.revision != "main":
                raise
            return False
        return True

    def _cached_commits(self) -> list[str]:
        """The commits that the revision may mean, best first."""
        times = {
            commit: time
            for commit, time in self.cache.commits().items()
            if "main" in (self.cache.fetched_as(commit) or ["main"]) or self.revision != "main"
        }
        converted = {
            str(entry.facts.get("version")): entry.created
            for entry in reversed(self.conversions.entries())
            if self.may_convert and entry.facts.get("revision") == self.revision
        }
        named = self.cache.ref(self.revision)
        if self.revision == "main":
            times |= converted
        elif named:
            return [named]
        else:
            short = re.fullmatch(r"[0-9a-f]{7,}", self.revision)
            times = {c: t for c, t in times.items() if short and c.startswith(short[0])} | converted
        newest = sorted(times, key=lambda commit: -times[commit])
        return list(dict.fromkeys([named, *newest] if named else newest))

    def _stored(self, commit: str) -> ModelFiles | None:
        if self.may_convert and (found := self.conversions.current(commit)):
            return found
        listing = self._known_listing(commit)
        for snapshot, present in self.cache.snapshots(commit).items():
            try:
                weights, projector = self._choose(listing or present)
            except ModelError as error:
                if choice.candidates(present, self.request.role):
                    self.cache_problem = self.cache_problem or error.message
                continue
            missing = [n for n in _with_shards(weights, projector) if n not in present]
            try:
                if missing:
                    raise ModelError(f"{snapshot} lacks {', '.join(missing)}")
                return self._found(snapshot, weights, projector)
            except ModelError as error:
                self.cache_problem = self.cache_problem or error.message
        return None

    def _can_convert(self, commit: str) -> bool:
        """Whether this commit was converted by an earlier release, or its weights are cached."""
        if not self.may_convert:
            return False
        if any(entry.facts.get("version") == commit for entry in self.conversions.entries()):
            return True
        snapshot = self.cache.snapshot(commit)
        present = self.cache.snapshots(commit).get(snapshot, [])
        names = self._known_listing(commit) or present
        with suppress(DroverError, OSError):
            weights = preflight.weight_files(snapshot, names) if is_convertible(names) else []
            return bool(weights) and all((snapshot / name).exists() for name in weights)
        return False

    def _build(self, commit: str) -> ModelFiles:
        self.request.require_fetching(self.source)
        if self._can_convert(commit) or self._converts(names := self._listing(commit)):
            return self._convert(commit)
        weights, projector = self._choose(names)
        self._download(commit, _with_shards(weights, projector), check=True)
        self.cache_problem = None
        return self._found(self._destination(commit), weights, projector)

    def _convert(self, commit: str) -> ModelFiles:
        sources = partial(self._sources, commit)
        try:
            return self.conversions.obtain(commit, sources, revision=self.revision)
        except ModelError as error:
            # A commit never changes, so once all its files are known a retry cannot help.
            if error.code == "unsupported_model" and self._known_listing(commit):
                raise ConfigError(f"{self.source}: {error}", code=error.code) from None
            raise

    def _sources(self, commit: str) -> tuple[Path, list[str]]:
        snapshot, names = self._destination(commit), self._source_listing(commit)
        self._download(commit, preflight.metadata_files(names))
        preflight.spec_for(snapshot)  # Refuses an unsupported model before its weights download.
        self._download(commit, weights := preflight.weight_files(snapshot, names))
        return snapshot, weights

    def _source_listing(self, commit: str) -> list[str]:
        present = self.cache.snapshots(commit).get(self.cache.snapshot(commit), [])
        if self._known_listing(commit) or not any(n.endswith(".safetensors") for n in present):
            return self._listing(commit)
        # Another library's partial download may lack the pooling or chat template files.
        # A README or .gitattributes shows that the whole repository was downloaded.
        if {".gitattributes", "README.md"}.isdisjoint(present):
            with suppress(ModelError):
                return self._listing(commit)
        return present

    def _known_listing(self, commit: str) -> list[str] | None:
        return self.listings.get(commit) or self.cache.listing(commit)

    def _listing(self, commit: str) -> list[str]:
        names = self._known_listing(commit) or self._query_hub(commit)[1]
        if not self.request.preview_folder:
            self.cache.remember(commit, self.revision, names)
        return names

    def _converts(self, names: list[str]) -> bool:
        return self.may_convert and is_convertible(names)

    def _check(self, names: list[str]) -> None:
        if self._converts(names):
            self.conversions.check_kind()
        elif "adapter_config.json" in names and not any(map(is_gguf, names)):
            raise ConfigError(
                f"{self.source} is a PEFT adapter; convert it with llama.cpp's "
                "convert_lora_to_gguf.py and give that file as `lora`"
            )
        else:
            self._choose(names)

    def _choose(self, names: list[str]) -> tuple[str, str | None]:
        weights = weights_in(self.source, names, self.request.role)
        if not self.request.with_projector:
            return weights, None
        return weights, choice.projector_for(weights, names, one_model=True)

    def _found(self, snapshot: Path, weights: str, projector: str | None) -> ModelFiles:
        beside = snapshot / projector if projector else None
        found = self.request.verified(snapshot / weights, beside)
        if not is_gguf(self.source.path):
            self.request.report(f"{self.source}: chose {weights}")
        return found

    def _record(self, commit: str) -> None:
        """Cache the file list and the revision's commit, so that the next start need not ask."""
        if names := self.listings.get(commit):
            self.cache.remember(commit, self.revision, names)
        if (known := self.cache.ref(self.revision)) == commit or is_commit(self.revision):
            return
        if self.request.refresh:
            with disk.writing(self.cache.root, "HF_HUB_CACHE"):
                self.cache.set_ref(self.revision, commit)
        elif not known:
            with suppress(OSError):
                self.cache.set_ref(self.revision, commit)

    def _destination(self, commit: str) -> Path:
        return self.request.preview_folder or self.cache.snapshot(commit)

    def _download(self, commit: str, names: list[str], *, check: bool = False) -> None:
        """With `check`, cached files that differ from the Hub's are downloaded again too."""
        snapshot = self.cache.snapshot(commit)
        if folder := self.request.preview_folder:
            if missing := [name for name in names if not _link(snapshot / name, folder / name)]:
                client = self._client(f"{self.source.repo} ({', '.join(missing)})")
                client.preview(commit, missing, folder)
            return
        missing = [name for name in names if not (snapshot / name).exists()]
        if wanted := names if check or self.request.refresh else missing:
            what = f"{self.source.repo} ({', '.join(missing or wanted)})"
            self._client(what).download(commit, wanted)

    def _query_hub(self, revision: str) -> tuple[str, list[str]]:
        at = "" if self.revision == "main" else f" at revision {self.revision}"
        commit, files = self._client(f"{self.source}{at}").resolve(revision)
        self.listings[commit] = sorted(files)
        return commit, self.listings[commit]

    def _client(self, what: str) -> "HubClient":
        self.request.require_fetching(what)
        require_network(f"{what} is missing from the cache at {self.cache.root}")
        from serve_app.store.hub_client import HubClient

        return HubClient(self.source.repo, self.cache, self.request)


def _link(cached: Path, link: Path) -> bool:
    """Link to a cached file. False if it is missing, or is a damaged GGUF."""
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(ModelError):
        if cached.exists() and (not is_gguf(cached.name) or verify_file(cached)):
            link.symlink_to(cached)
            return True
    return False


def _with_shards(*names: str | None) -> list[str]:
    return [shard for name in names if name for shard in choice.shards(name)]
