"""Which llama-server runs: DROVER_LLAMA_SERVER, else a bundle's, PATH's or a managed one.

`archive` and `conda` are imported only where they are used, since they slow every command's start.
"""

import contextlib
import logging
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Literal, get_args
from urllib.parse import unquote, urlsplit

from serve_app.config.bundle import active_bundle
from serve_app.config.home import offline
from serve_app.config.paths import absolute
from serve_app.config.records import read_record
from serve_app.config.variables import variable
from serve_app.engine.build.binary import Binary, probe
from serve_app.engine.build.records import cached_probe, write_record
from serve_app.engine.install import debian
from serve_app.engine.install.folder import Report, engines_folder, install_once, installed, locked
from serve_app.errors import EngineError

Kind = Literal["debian", "conda-forge"]
_KINDS: tuple[Kind, ...] = get_args(Kind)
_VARIABLE = "DROVER_LLAMA_SERVER"
_ARCHIVES = (".tar.gz", ".tgz", ".zip")
logger = logging.getLogger(__name__)


def find_engine(*, gpu: bool = False, report: Report | None = None, install: bool = True) -> Binary:
    """The engine for this node. With `install=False`, one that is missing is an error."""
    report = report or logger.info
    if named := variable(_VARIABLE):
        return _named_engine(named, report, install)
    if bundle := active_bundle():
        return probe(bundle.engine(gpu), "DROVER_BUNDLE")
    if on_path := shutil.which("llama-server"):
        return probe(Path(on_path), "PATH")
    if gpu:
        return managed_engine("conda-forge", gpu=True, report=report, install=install)
    return default_engine(report=report, install=install)


def managed_engine(
    kind: Kind, *, gpu: bool = False, report: Report = logger.info, install: bool = True
) -> Binary:
    """One particular managed build, installed first if need be."""
    cuda = gpu and sys.platform != "darwin"  # The only macOS build already has Metal.
    folder = engines_folder() / (f"{kind}-cuda" if cuda else kind)
    if path := installed(folder):
        return probe(path, kind)
    if not install or offline():
        raise _missing(f"the {folder.name} build of llama.cpp", folder)
    if kind == "debian":
        fill = partial(debian.install, report=report)
    else:
        from serve_app.engine.install import conda

        fill = partial(conda.install, report=report, home=folder, cuda=cuda)
    return probe(install_once(folder, fill, report), kind)


def default_engine(*, report: Report = logger.info, install: bool = True) -> Binary:
    """The managed CPU engine: the first that installs, and from then on always that one."""
    choice = engines_folder() / "default.json"
    if binary := _chosen(choice):
        return binary
    if not install or offline():
        if not (binary := _any_installed()):
            raise _missing("llama.cpp", engines_folder())
        return _save_choice(choice, binary) if install else binary
    try:
        lock = locked(choice, report)
    except EngineError:
        if binary := _any_installed():  # DROVER_HOME may be read-only.
            return binary
        raise
    with lock:
        return _save_choice(choice, _chosen(choice) or _first_that_installs(report))


def _chosen(choice: Path) -> Binary | None:
    kind = (read_record(choice) or {}).get("kind")
    return _existing(kind) if kind in _KINDS else None


def _save_choice(choice: Path, binary: Binary) -> Binary:
    with contextlib.suppress(OSError):
        write_record(choice, {"kind": binary.origin})
    return binary


def _existing(kind: Kind) -> Binary | None:
    path = installed(engines_folder() / kind)
    return probe(path, kind) if path else None


def _any_installed() -> Binary | None:
    return _existing("debian") or _existing("conda-forge")


def _first_that_installs(report: Report) -> Binary:
    if binary := _existing("debian"):
        return binary
    errors = []
    if debian.is_debian():
        try:
            return managed_engine("debian", report=report)
        except EngineError as error:
            errors.append(f"Debian's llama.cpp could not be installed: {error}")
            report(f"{errors[0]}\nUsing conda-forge's instead")
    try:
        return managed_engine("conda-forge", report=report)
    except EngineError as error:
        remedy = f"Check the network, or set {_VARIABLE} to a llama-server binary or archive."
        raise EngineError("\n".join([*errors, error.message, remedy])) from None


def _missing(what: str, folder: Path) -> EngineError:
    if offline():
        return EngineError(
            f"{what} is not installed in {folder}, and DROVER_OFFLINE forbids downloading it; "
            f"set {_VARIABLE} to a local llama-server or release archive, or go online once"
        )
    return EngineError(f"{what} is not installed in {folder} yet; `drover serve` installs it")


def _named_engine(named: str, report: Report, install: bool) -> Binary:
    sha256 = _expected_sha256()
    if re.match(r"(?i)https?://", named):
        if active_bundle():
            raise EngineError(
                f"{_VARIABLE} is a URL, and nothing is downloaded while DROVER_BUNDLE is set; "
                f"unset {_VARIABLE} to use the bundle's engine"
            )
        try:
            urlsplit(named)
        except ValueError as error:
            raise EngineError(f"{_VARIABLE} is not a valid URL: {error}") from None
        if not sha256:
            raise EngineError(
                f"{_VARIABLE} is a URL, so {_VARIABLE}_SHA256 must give the archive's checksum"
            )
        return _archive_engine(named, sha256, report, install)
    if named.startswith("file://"):
        named = unquote(named.removeprefix("file://").removeprefix("localhost"))
    elif re.match(r"\w+://", named):
        raise EngineError(f"{_VARIABLE} must be a local path, or an http or https URL")
    try:
        if named.lower().endswith(_ARCHIVES):
            file = absolute(named)
            return _archive_engine(file, sha256 or _digest(file), report, install)
        path = _executable(named)
        if sha256 and (actual := _digest(path)) != sha256:
            from serve_app.engine.install.archive import checksum_error

            raise checksum_error(path, actual, sha256)
        return probe(path, _VARIABLE)
    except OSError as error:
        raise EngineError(f"{_VARIABLE} names {named}: {error.strerror}; correct it") from None


def _expected_sha256() -> str:
    # Release pages show "sha256:HEX", and sha256sum prints "HEX  FILE".
    text = variable(f"{_VARIABLE}_SHA256").lower().removeprefix("sha256:")
    if text and not re.match(r"[0-9a-f]{64}(\s|$)", text):
        raise EngineError(f"{_VARIABLE}_SHA256 must be 64 hexadecimal digits, as sha256sum prints")
    return text[:64]


def _executable(named: str) -> Path:
    path = absolute(shutil.which(named) or named)
    candidates = (path / "llama-server", path / "bin/llama-server") if path.is_dir() else (path,)
    if found := next(filter(Path.is_file, candidates), None):
        return found
    raise EngineError(
        f"{_VARIABLE} names {path}, where this node has no llama-server; correct it, or unset "
        "it to use a managed engine"
    )


def _digest(file: Path) -> str:
    from serve_app.engine.install.archive import sha256_of

    return cached_probe(file, "sha256", partial(sha256_of, file))


def _archive_engine(source: Path | str, sha256: str, report: Report, install: bool) -> Binary:
    folder = engines_folder() / f"archive-{sha256[:32]}"
    if path := installed(folder):
        return probe(path, "archive")
    from serve_app.engine.install import archive

    if isinstance(source, Path):
        source.stat()  # A missing file is reported as that, not as "not installed".
    if not install or (offline() and isinstance(source, str)):
        raise _missing(archive.redacted(source), folder)
    fill = partial(archive.install, report=report, source=source, sha256=sha256)
    return probe(install_once(folder, fill, report), "archive")
