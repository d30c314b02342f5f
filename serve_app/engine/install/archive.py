"""A llama.cpp release archive as an engine, from a file or a URL."""

import errno
import gzip
import http.client
import shutil
import stat
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import urlsplit

from serve_app.config.checksum import sha256_of
from serve_app.config.paths import redacted
from serve_app.config.temp_folder import is_no_space
from serve_app.engine.install.folder import Contents, Report
from serve_app.errors import EngineError

_UNPACK_ERRORS = (
    *(tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError),
    *(NotImplementedError, FileExistsError, KeyError, ValueError),
)


@dataclass(frozen=True)
class _Member:
    name: str
    size: int = 0
    mode: int = 0
    open: Callable[[], IO[bytes] | None] | None = None
    link: str | None = None


def checksum_error(source: Path | str, actual: str, expected: str) -> EngineError:
    return EngineError(
        f"{redacted(source)} has the SHA-256 {actual}, but DROVER_LLAMA_SERVER_SHA256 is "
        f"{expected}; fetch the file again or correct the checksum"
    )


def install(
    target: Path, scratch: Path, report: Report, *, source: Path | str, sha256: str
) -> Contents:
    file = source if isinstance(source, Path) else scratch / "archive"
    if isinstance(source, str):
        report(f"Downloading {redacted(source)}")
        download(source, file, "DROVER_LLAMA_SERVER")
    if (actual := sha256_of(file)) != sha256:
        raise checksum_error(source, actual, sha256)
    unpack(file, target, source)
    return Contents("archive", find_server(target, source), {"sha256": sha256})


def unpack(file: Path, target: Path, source: Path | str) -> None:
    try:
        extract(file, target)
    except _UNPACK_ERRORS as error:
        raise EngineError(
            f"cannot unpack {redacted(source)}: {error}; use a .tar.gz or .zip from llama.cpp's "
            "releases"
        ) from None


def find_server(target: Path, source: Path | str) -> Path:
    servers = [path for path in target.rglob("llama-server") if path.is_file()]
    if not servers:
        raise EngineError(
            f"{redacted(source)} holds no llama-server; use the binary release for this platform"
        )
    return min(servers, key=lambda p: (len(p.parts), p))


def download(url: str, file: Path, setting: str) -> Path:
    """`setting` is the variable that errors tell the user to check."""
    if urlsplit(url).username:
        raise EngineError(
            f"{setting} cannot carry a password; use a signed URL or download the file"
        )
    try:
        with urllib.request.urlopen(url, timeout=60) as reply, file.open("wb") as output:
            shutil.copyfileobj(reply, output)
            if reply.length:
                raise http.client.HTTPException("the connection closed early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        if is_no_space(error):
            raise
        raise EngineError(
            f"cannot download {redacted(url)}: {error}; check {setting} and the network"
        ) from None
    return file


def extract(file: Path, target: Path) -> None:
    """Unpack files and links that stay inside `target`. Anything else is a ValueError."""
    if tarfile.is_tarfile(file):
        with tarfile.open(file) as tar:
            _write(list(_tar_members(tar)), target.resolve())
    else:
        with zipfile.ZipFile(file) as archive:
            _write(list(_zip_members(archive)), target.resolve())


def _tar_members(tar: tarfile.TarFile) -> Iterator[_Member]:
    for item in tar:
        if item.issym():
            yield _Member(item.name, link=item.linkname)
        elif item.isfile() or item.islnk():
            yield _Member(item.name, item.size, item.mode, partial(tar.extractfile, item))
        elif not item.isdir():
            raise ValueError(f"{item.name!r} is not a file, folder or link")


def _zip_members(archive: zipfile.ZipFile) -> Iterator[_Member]:
    for item in archive.infolist():
        mode = item.external_attr >> 16
        if item.flag_bits & 1:
            raise ValueError("it is encrypted")
        if stat.S_ISLNK(mode):
            with archive.open(item) as link:
                yield _Member(item.filename, link=link.read(4096).decode())
        elif not item.is_dir():
            # Many tools that write a zip drop its execute bits.
            yield _Member(item.filename, item.file_size, 0o755, partial(archive.open, item))


def _write(members: list[_Member], root: Path) -> None:
    if sum(member.size for member in members) > shutil.disk_usage(root).free:
        raise OSError(errno.ENOSPC, "the unpacked archive is larger than the free disk space")
    links = []
    # Links come last, so that no file is written through one.
    for member in sorted(members, key=lambda member: member.link is not None):
        name = PurePosixPath(member.name)
        path = root / name
        if name.is_absolute() or ".." in name.parts or not _inside(path.parent, root):
            raise ValueError(f"{member.name!r} lies outside the archive's folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.link is not None:
            path.symlink_to(member.link)
            links.append(path)
        elif member.open and (data := member.open()):
            with data, path.open("wb") as output:
                shutil.copyfileobj(data, output)
            path.chmod(0o755 if member.mode & 0o111 else 0o644)
    for path in links:
        if not _inside(path, root):
            raise ValueError(f"the link {path.name!r} points outside the archive's folder")


def _inside(path: Path, root: Path) -> bool:
    try:
        return path.resolve().is_relative_to(root)
    except RuntimeError:  # A loop of links.
        return False
