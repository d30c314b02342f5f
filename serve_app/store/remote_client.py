"""Listing and downloading through fsspec, with errors that never repeat a URL's credentials."""

import posixpath
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit, urlunsplit

from serve_app.config.paths import redacted
from serve_app.config.temp_folder import is_no_space
from serve_app.errors import ConfigError, ModelError
from serve_app.store import choice
from serve_app.store.header_only import range_headers, take_range
from serve_app.store.request import FetchRequest
from serve_app.store.source import RemoteSource, is_gguf

RETRY_PAUSES_S = (0.5, 1.0, 2.0)
_STAMPS = ("ETag", "etag", "generation", "Content-MD5", "Last-Modified", "LastModified")
_CREDENTIALS = {
    "s3": "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the node's role",
    "gs": "check GOOGLE_APPLICATION_CREDENTIALS, or the node's service account",
}
T = TypeVar("T")


class RemoteFile(NamedTuple):
    url: str
    name: str
    size: int | None
    stamp: str | None
    """The ETag, checksum or date, which changes when the content does."""


class RemoteClient:
    def __init__(self, source: RemoteSource) -> None:
        self._source, self._scheme = source, urlsplit(source.url).scheme
        self._is_web = self._scheme.startswith("http")
        self._options: dict[str, Any] = {}
        self._fs: Any = None

    def locate(
        self, role: choice.Role, with_projector: bool
    ) -> tuple[list[RemoteFile], str | None]:
        """The model's shards, and the URL of a projector beside them."""
        url = self._source.url
        if self._is_web:
            parts = urlsplit(url)
            urls = [urlunsplit(parts._replace(path=path)) for path in choice.shards(parts.path)]
            return [self._describe(shard) for shard in urls], None
        names: list[str] = []
        if is_gguf(url):
            url, name = posixpath.split(url)
            files = [self._describe(f"{url}/{shard}") for shard in choice.shards(name)]
            with suppress(ModelError):  # the right to read a file need not include listing
                names = self._list(url, depth=1) if role == "model" else []
        else:
            names = self._list(url, depth=None)
            name = choice.choose(names, self._source.tag, role, self._source)
            files = [self._describe(f"{url}/{shard}") for shard in choice.shards(name)]
        try:
            beside = choice.projector_for(name, names, one_model=False) if role == "model" else None
        except ConfigError:
            if with_projector:
                raise
            beside = None
        return files, f"{url}/{beside}" if beside else None

    def download(self, file: RemoteFile, folder: Path, request: FetchRequest) -> Path:
        path = folder / file.name

        def attempt() -> None:
            from fsspec.callbacks import Callback

            with request.bar(file.name, file.size) as update:
                callback = Callback(hooks={"bar": lambda size, value, **_: update(value, size)})
                self._fs.get_file(file.url, str(path), callback=callback)
            if file.size is not None and path.stat().st_size != file.size:
                raise EOFError

        self._call(file.url, attempt)
        return path

    def read(self, file: RemoteFile, start: int, end: int) -> bytes:
        """A file's bytes from `start` up to `end`."""

        def attempt() -> bytes:
            if not self._is_web:
                return bytes(self._fs.cat_file(file.url, start=start, end=end))
            # As a stream: `cat_file` would take the whole file from a server that ignores Range.
            options = {"block_size": 0, "size": end, "headers": range_headers(start, end)}
            with self._fs.open(file.url, **options) as body:
                return take_range(body.r.status, iter(partial(body.read, 2**16), b""), start, end)

        return self._call(file.url, attempt)

    def _list(self, url: str, depth: int | None) -> list[str]:
        prefix = url.partition("://")[2] + "/"
        found = self._call(url, lambda: self._fs.find(url, maxdepth=depth))
        return [name.removeprefix(prefix) for name in found if name.startswith(prefix)]

    def _describe(self, url: str) -> RemoteFile:
        info = self._call(url, lambda: self._fs.info(url))
        name = posixpath.basename(unquote(urlsplit(url).path) if self._is_web else url)
        stamp = next((str(info[key]) for key in _STAMPS if info.get(key)), None)
        name = name if is_gguf(name) and name.isprintable() else "model.gguf"
        return RemoteFile(url, name, info.get("size") or None, stamp)

    def _connect(self) -> Any:
        try:
            import fsspec

            options = self._options
            if self._is_web:
                import aiohttp

                # The default would end any download that takes five minutes.
                timeout = aiohttp.ClientTimeout(total=None, sock_connect=20, sock_read=60)
                options = {
                    "client_kwargs": {"timeout": timeout, "trust_env": True},
                    "encoded": " " not in self._source.url,  # a signature covers the exact bytes
                }
            return fsspec.filesystem(
                self._scheme, skip_instance_cache=True, use_listings_cache=False, **options
            )
        except ImportError:
            raise ConfigError(
                f"{self._source} needs Drover's `remote` extra on every node: "
                "pip install '.[remote]' in a clone of Drover"
            ) from None

    def _call(self, url: str, call: Callable[[], T]) -> T:
        pauses = iter(RETRY_PAUSES_S)
        while True:
            try:
                self._fs = self._fs or self._connect()
                return call()
            except ConfigError:
                raise
            # Each back end has errors of its own, whose text may hold the signed URL.
            except Exception as error:
                if is_no_space(error):
                    raise
                if type(error).__name__ == "NoCredentialsError" and not self._options:
                    self._options, self._fs = {"anon": True}, None  # the bucket may be public
                    continue
                problem, transient = self._explain(error, redacted(url))
            if not transient or (pause := next(pauses, None)) is None:
                raise ModelError(problem)
            time.sleep(pause)

    def _explain(self, error: BaseException, url: str) -> tuple[str, bool]:
        """The message for a failure, and whether another try may cure it."""
        # fsspec reports every failure over HTTP as a missing file, caused by the real error.
        if self._is_web and error.__cause__:
            error = error.__cause__
        status = getattr(error, "status", None) or getattr(error, "code", None)
        if status in (401, 403) or isinstance(error, PermissionError) or "Forbidden" in str(error):
            remedy = _CREDENTIALS.get(self._scheme, "check the password; a signed URL may expire")
            return f"access to {url} was refused; {remedy}", False
        if status == 404 or isinstance(error, FileNotFoundError):
            return f"{url} does not exist; check the address", False
        if status == 429:
            return f"the server's rate limit stopped the download of {url}; try again later", True
        if isinstance(error, EOFError):
            return f"the download of {url} ended early, or the file is being replaced", True
        cause = f"HTTP {status}" if isinstance(status, int) else type(error).__name__
        return f"cannot get {url} ({cause}); check the address, the network and any proxy", True
