"""The engine that DROVER_LLAMA_SERVER names: a binary, a folder or an archive.

`archive` is imported only where it is used, since it slows every command's start.
"""

import re
import shutil
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from serve_app.config.bundle import active_bundle
from serve_app.config.checksum import sha256_of
from serve_app.config.home import offline
from serve_app.config.paths import absolute, redacted
from serve_app.config.variables import variable
from serve_app.engine.build.binary import Binary, probe
from serve_app.engine.build.records import cached_probe
from serve_app.engine.install.folder import (
    Report,
    engines_folder,
    install_once,
    installed,
    not_installed,
)
from serve_app.errors import EngineError

VARIABLE = "DROVER_LLAMA_SERVER"
_ARCHIVES = (".tar.gz", ".tgz", ".zip")


def named_engine(named: str, report: Report, install: bool) -> Binary:
    sha256 = _expected_sha256()
    if re.match(r"(?i)https?://", named):
        if active_bundle():
            raise EngineError(
                f"{VARIABLE} is a URL, and nothing is downloaded while DROVER_BUNDLE is set; "
                f"unset {VARIABLE} to use the bundle's engine"
            )
        try:
            urlsplit(named)
        except ValueError as error:
            raise EngineError(f"{VARIABLE} is not a valid URL: {error}") from None
        if not sha256:
            raise EngineError(
                f"{VARIABLE} is a URL, so {VARIABLE}_SHA256 must give the archive's checksum"
            )
        return _archive_engine(named, sha256, report, install)
    if named.startswith("file://"):
        named = unquote(named.removeprefix("file://").removeprefix("localhost"))
    elif re.match(r"\w+://", named):
        raise EngineError(f"{VARIABLE} must be a local path, or an http or https URL")
    try:
        if named.lower().endswith(_ARCHIVES):
            file = absolute(named)
            return _archive_engine(file, sha256 or _digest(file), report, install)
        path = _executable(named)
        if sha256 and (actual := _digest(path)) != sha256:
            from serve_app.engine.install.archive import checksum_error

            raise checksum_error(path, actual, sha256)
        return probe(path, VARIABLE)
    except OSError as error:
        raise EngineError(f"{VARIABLE} names {named}: {error.strerror}; correct it") from None


def _expected_sha256() -> str:
    # Release pages show "sha256:HEX", and sha256sum prints "HEX  FILE".
    text = variable(f"{VARIABLE}_SHA256").lower().removeprefix("sha256:")
    if text and not re.match(r"[0-9a-f]{64}(\s|$)", text):
        raise EngineError(f"{VARIABLE}_SHA256 must be 64 hexadecimal digits, as sha256sum prints")
    return text[:64]


def _executable(named: str) -> Path:
    path = absolute(shutil.which(named) or named)
    candidates = (path / "llama-server", path / "bin/llama-server") if path.is_dir() else (path,)
    if found := next(filter(Path.is_file, candidates), None):
        return found
    raise EngineError(
        f"{VARIABLE} names {path}, where this node has no llama-server; correct it, or unset "
        "it to use a managed engine"
    )


def _digest(file: Path) -> str:
    return cached_probe(file, "sha256", partial(sha256_of, file))


def _archive_engine(source: Path | str, sha256: str, report: Report, install: bool) -> Binary:
    folder = engines_folder() / f"archive-{sha256[:32]}"
    if path := installed(folder):
        return probe(path, "archive")
    from serve_app.engine.install import archive

    if isinstance(source, Path):
        source.stat()  # A missing file is reported as that, not as "not installed".
    if not install or (offline() and isinstance(source, str)):
        raise not_installed(redacted(source), folder)
    fill = partial(archive.install, report=report, source=source, sha256=sha256)
    return probe(install_once(folder, fill, report), "archive")
