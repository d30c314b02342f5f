"""Models at s3://, gs:// and https:// addresses, downloaded once into DROVER_HOME."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from serve_app.config.units import human
from serve_app.errors import DroverError
from serve_app.store import disk
from serve_app.store.header_only import copy_header
from serve_app.store.model_cache import CacheEntry, ModelCache, digest
from serve_app.store.remote_client import RemoteClient
from serve_app.store.request import FetchRequest, ModelFiles, require_network
from serve_app.store.source import RemoteSource, is_gguf
from serve_app.store.verify import verify_model

# The parts of a signed URL that change each time it is issued: S3, Google, CloudFront, Azure.
_SIGNATURE = re.compile(
    r"(x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|sk(oid|tid|[tesv])|(access_)?token)",
    re.IGNORECASE,
)


def identity(source: RemoteSource) -> str:
    """The same for two URLs that differ only in their credentials."""
    url = urlsplit(source.url)
    if not url.scheme.startswith("http"):
        return digest(source.url, source.tag)
    query = url.query.split("&")
    kept = [pair for pair in query if pair and not _SIGNATURE.fullmatch(pair.partition("=")[0])]
    if not is_gguf(url.path):
        # In /download?token=A, the token may be all that names the file.
        kept += [pair for pair in query if pair.lower().startswith("token=")]
    return digest(url.scheme, url.hostname, url.port, url.path, *sorted(kept))


def find_remote(source: RemoteSource, request: FetchRequest) -> ModelFiles:
    cache = ModelCache.in_drover_home("downloaded")
    source_key = digest(identity(source), request.role)
    entry = None if request.refresh else cache.acquire(source_key, request.locks)
    if not entry:
        request.require_fetching(source)
        require_network(f"{source} is missing from {cache.folder}")
    if not entry and request.preview_folder:
        weights, projector = _preview(source, request.preview_folder, request)
    else:
        entry = entry or _download(source, cache, source_key, request)
        weights, projector = entry.files[0], entry.facts.get("projector")
    if not source.url.partition("?")[0].lower().endswith(".gguf"):
        request.report(f"{source}: chose {weights.name}")
    found = request.verified(weights)
    if request.with_projector and projector:
        beside = replace(request, role="projector", with_projector=False)
        return replace(found, projector=find_remote(RemoteSource(projector), beside).shards)
    return found


def _preview(source: RemoteSource, folder: Path, request: FetchRequest) -> tuple[Path, str | None]:
    client = RemoteClient(source)
    files, projector = client.locate(request.role, request.with_projector)
    for file in files:
        copy_header(partial(client.read, file), file.size, folder / file.name)
    return folder / files[0].name, projector


def _download(
    source: RemoteSource, cache: ModelCache, source_key: str, request: FetchRequest
) -> CacheEntry:
    client = RemoteClient(source)
    with cache.building(source_key, request.waiting(f"the download of {source}")) as scratch:
        if not request.refresh and (entry := cache.acquire(source_key, request.locks)):
            return entry
        files, projector = client.locate(request.role, request.with_projector)
        version = digest(*((file.name, file.size, file.stamp) for file in files))
        facts = {"version": version, "projector": projector}
        # With no ETag or date from the server, only a download shows whether the file changed.
        stamped = all(file.stamp for file in files)
        newest = cache.acquire(source_key, request.locks) if stamped else None
        if newest and newest.facts == facts:
            return newest
        disk.require_space(scratch, size := sum(file.size or 0 for file in files), source)
        request.report(f"downloading {source}" + (f" ({human(size)})" if size else ""))
        paths = [client.download(file, scratch, request) for file in files]
        try:
            verify_model(paths[0], request.role)
        except DroverError as error:
            # The scratch folder's path would mean nothing to the user.
            raise type(error)(f"{source}: {error.message.replace(f'{scratch}/', '')}") from None
        return cache.publish(paths, source_key, str(source), request.locks, **facts)
