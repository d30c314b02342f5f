"""Calls to the Hub through huggingface_hub, with retries and errors that name the remedy."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple, TypeVar

import huggingface_hub as hf
from huggingface_hub import errors

from serve_app.config.checksum import sha256_of
from serve_app.config.paths import redacted
from serve_app.config.temp_folder import is_no_space
from serve_app.config.units import human
from serve_app.errors import ModelError
from serve_app.store import disk
from serve_app.store.choice import ABSENT
from serve_app.store.header_only import copy_header, range_headers, take_range
from serve_app.store.hub_cache import RepoCache, is_commit
from serve_app.store.lease import lease
from serve_app.store.model_cache import digest
from serve_app.store.request import FetchRequest, bar_class
from serve_app.store.source import is_gguf
from serve_app.store.verify import verify_file

RETRY_PAUSES_S = (0.5, 1.0, 2.0)
_LONGEST_PAUSE_S = 10
_TIMEOUT_S = 20
T = TypeVar("T")


class _HubFile(NamedTuple):
    name: str
    etag: str
    size: int


class HubClient:
    def __init__(self, repo: str, cache: RepoCache, request: FetchRequest) -> None:
        self._repo, self._cache, self._request = repo, cache, request
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._token = _token()

    def resolve(self, revision: str, *, sizes: bool = False) -> tuple[str, dict[str, int]]:
        """The commit that a revision means now, and its files, with their sizes if asked or 0."""
        api = hf.HfApi(endpoint=self._endpoint, token=self._token)
        info = self._call(
            f"revision {revision}",
            lambda: api.model_info(
                self._repo, revision=revision, timeout=_TIMEOUT_S, files_metadata=sizes
            ),
        )
        if not info.sha or not is_commit(info.sha):
            raise ModelError(f"{redacted(self._endpoint)} named no commit; check HF_ENDPOINT")
        files = {PurePosixPath(file.rfilename): file.size or 0 for file in info.siblings or ()}
        return info.sha, {str(p): n for p, n in files.items() if ".." not in p.parts and not p.root}

    def download(self, commit: str, names: Sequence[str]) -> None:
        """Bring these files into the commit's snapshot, once among all who share the cache."""
        cache, snapshot = self._cache, self._cache.snapshot(commit)
        files = [self._describe(commit, name) for name in names]
        with disk.writing(cache.root, "HF_HUB_CACHE"):
            files = [file for file in files if not _is_intact(snapshot / file.name, file)]
            for index, file in enumerate(files):
                waiting = self._request.waiting(f"the download of {self._repo}/{file.name}")
                work = disk.make_folder(cache.root, cache.work)
                with lease(work, digest(file.etag), waiting) as scratch:
                    if _is_intact(snapshot / file.name, file):
                        continue
                    if not _is_intact(blob := cache.blob(file.etag), file):
                        left = sum(f.size for f in files[index:] if not cache.blob(f.etag).exists())
                        disk.require_space(scratch, left, self._repo)
                        self._fetch(commit, file, scratch).replace(blob)
                    cache.link(blob, snapshot / file.name)

    def preview(self, commit: str, names: Sequence[str], folder: Path) -> None:
        """Put the headers of GGUF files in `folder`, and small files whole. Weights are skipped."""
        for name in names:
            if is_gguf(name):
                size = self._describe(commit, name).size
                copy_header(partial(self.read, commit, name), size, folder / name)
            elif not name.endswith(".safetensors"):
                self._fetch(commit, self._describe(commit, name), folder).replace(folder / name)

    def read(self, commit: str, name: str, start: int, end: int) -> bytes:
        """A file's bytes from `start` up to `end`."""
        url = hf.hf_hub_url(self._repo, name, revision=commit, endpoint=self._endpoint)
        headers = range_headers(start, end)
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"

        def attempt() -> bytes:
            # The library's client drops the token when a redirect leads to another host.
            with hf.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_S
            ) as response:
                hf.hf_raise_for_status(response)
                return take_range(response.status_code, response.iter_bytes(), start, end)

        return self._call(name, attempt)

    def _describe(self, commit: str, name: str) -> _HubFile:
        url = hf.hf_hub_url(self._repo, name, revision=commit, endpoint=self._endpoint)
        found = self._call(
            name,
            lambda: hf.get_hf_file_metadata(
                url, token=self._token, timeout=_TIMEOUT_S, endpoint=self._endpoint
            ),
        )
        if found.size is None or not re.fullmatch(r"[\w-]+", found.etag or ""):
            raise ModelError(f"{redacted(url)} came with no size or ETag; check HF_ENDPOINT")
        return _HubFile(name, str(found.etag), found.size)

    def _fetch(self, commit: str, file: _HubFile, scratch: Path) -> Path:
        large = file.size > 2**22 or is_gguf(file.name)
        if large:
            self._request.report(f"downloading {self._repo}/{file.name} ({human(file.size)})")

        def attempt() -> Path:
            # Into our own scratch folder: the library's locks in the shared cache have no
            # expiry, and its leftovers could not be told from other programs'.
            hf.hf_hub_download(
                self._repo,
                file.name,
                revision=commit,
                endpoint=self._endpoint,
                token=self._token,
                local_dir=scratch,
                cache_dir=scratch / ".cache",
                tqdm_class=bar_class(large and self._request.progress),
            )
            path = scratch / file.name
            if not _has_checksum(path, file):
                path.unlink()
                raise ValueError(f"{file.name} arrived with the wrong checksum")
            return path

        path = self._call(file.name, attempt).replace(scratch / file.etag)
        disk.sync_and_chmod(path)
        return path

    def _call(self, what: str, call: Callable[[], T]) -> T:
        pauses = iter(RETRY_PAUSES_S)
        while True:
            try:
                return call()
            # The library lets through the errors of whichever HTTP client it is built on.
            except Exception as error:
                problem, transient = self._explain(error, what)
            pause = next(pauses, None)
            if not transient or pause is None or (problem.retry_after_s or 0) > _LONGEST_PAUSE_S:
                raise problem
            time.sleep(max(pause, problem.retry_after_s or 0))

    def _explain(self, error: BaseException, what: str) -> tuple[ModelError, bool]:
        """The message for a failure, and whether another try may cure it."""
        causes = list(_causes(error))
        for cause in causes:
            if isinstance(cause, OSError) and _is_disk_error(cause):
                raise cause
            if "No space left on device" in str(cause):  # from the Xet downloader
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        refusal = next((c for c in causes if isinstance(c, errors.HfHubHTTPError)), None)
        if refusal is None:
            detail = _scrub(str(causes[-1]) or type(causes[-1]).__name__)
            text = f"cannot get {self._repo} from {redacted(self._endpoint)}: {detail}"
            return ModelError(f"{text}. Check the network, any proxy and HF_ENDPOINT"), True
        status = refusal.response.status_code
        if status == 429:
            return self._rate_limited(refusal), True
        if isinstance(refusal, errors.RevisionNotFoundError | errors.EntryNotFoundError):
            text = f"{self._repo} has no {what} on the Hub; check the name, or run `drover pull`"
            return ModelError(text, code=ABSENT), False
        return ModelError(self._refused(refusal, what)), status >= 500 or status == 408

    def _rate_limited(self, error: errors.HfHubHTTPError) -> ModelError:
        headers = error.response.headers
        limits = f"t={headers.get('Retry-After')};{headers.get('RateLimit')}"
        wait = int(match[1]) if (match := re.search(r"\bt=(\d+)", limits)) else None
        return ModelError(
            f"the Hub's rate limit stopped the download of {self._repo}; try again "
            f"{f'in {wait} s' if wait else 'later'}"
            f"{'' if self._token else ', or set HF_TOKEN for a higher limit'}",
            retry_after_s=wait,
        )

    def _refused(self, error: errors.HfHubHTTPError, what: str) -> str:
        repo, status = self._repo, error.response.status_code
        token = "check that HF_TOKEN may read it" if self._token else "set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return f"{repo} is gated: accept its terms at https://huggingface.co/{repo} and {token}"
        if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            return (
                f"the repository {repo} was not found on the Hub. Check the name; if it is "
                f"private, {token}; if a local path was meant, start it with ./ or /"
            )
        if status in (401, 403):
            return f"the Hub refused access to {repo} (HTTP {status}); {token}"
        return f"the Hub answered HTTP {status} for {what} of {repo}; try again later"


def _token() -> str | Literal[False]:
    try:
        token = hf.get_token()
    except OSError:  # another user's token file, in a shared HF_HOME
        return False
    # An HTTP client would refuse such a header, and quote it in its error.
    if token and not re.fullmatch(r"[!-~]+", token):
        raise ModelError("HF_TOKEN holds a space or a character that no token has; copy it again")
    return token or False


def _is_intact(path: Path, file: _HubFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    try:
        return not is_gguf(file.name) or bool(verify_file(path))
    except ModelError:
        return _has_checksum(path, file)  # if the Hub's own copy is bad, another won't help


def _has_checksum(path: Path, file: _HubFile) -> bool:
    # Only the ETags of large files are SHA-256 digests.
    return not re.fullmatch(r"[0-9a-f]{64}", file.etag) or sha256_of(path) == file.etag


def _is_disk_error(error: OSError) -> bool:
    # A firewall can refuse a socket with EACCES too, but then no file is named.
    refused = error.errno in (errno.EROFS, errno.EACCES) and error.filename is not None
    return refused or is_no_space(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _scrub(text: str) -> str:
    if token := _token():
        text = text.replace(token, "***")
    text = re.sub(r"Bearer .*", "Bearer ***", text, flags=re.DOTALL)
    return " ".join(re.sub(r"\w+://\S+", lambda url: redacted(url[0]), text).split())[:300]
