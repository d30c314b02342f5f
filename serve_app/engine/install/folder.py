"""An installed engine's folder. It is built elsewhere under a lock, then renamed into place."""

import platform
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from serve_app.config.home import drover_home, offline
from serve_app.config.records import read_record
from serve_app.engine.build.binary import Binary, probe, read_version
from serve_app.engine.build.records import FORMAT, write_record
from serve_app.errors import EngineError

MANIFEST = "drover-engine.json"
Report = Callable[[str], None]


class NotNewer(EngineError):
    """A source was asked for a newer build, and has none."""


@dataclass(frozen=True)
class Contents:
    """What an installer put in a folder."""

    origin: str
    executable: Path
    sources: Mapping[str, str]
    """Package versions, or an archive's checksum."""


def engines_folder() -> Path:
    """This platform's engines. Nodes of other kinds may share the same home."""
    return drover_home() / "engines" / f"{sys.platform}-{platform.machine().lower()}"


def installed(folder: Path) -> Path | None:
    """The llama-server in a published folder, or None if there is no such folder."""
    try:
        folder.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise EngineError(f"cannot read {folder}: {error.strerror}; check DROVER_HOME") from None
    manifest = read_record(folder / MANIFEST) or {}
    if manifest.get("format", FORMAT) > FORMAT:
        raise EngineError(
            f"{folder} was installed by a newer Drover; upgrade Drover or use another DROVER_HOME"
        )
    executable = folder / str(manifest.get("executable", ""))
    if not manifest or not executable.is_file():
        # Installing afresh would change the build without anyone having asked.
        raise EngineError(f"the engine in {folder} is damaged; delete that folder to reinstall it")
    return executable


def not_installed(what: str, folder: Path) -> EngineError:
    if offline():
        return EngineError(
            f"{what} is not installed in {folder}, and DROVER_OFFLINE forbids downloading it; "
            "set DROVER_LLAMA_SERVER to a local llama-server or release archive, or go online once"
        )
    return EngineError(f"{what} is not installed in {folder} yet; `drover serve` installs it")


def engine_in(folder: Path) -> Binary | None:
    """The build in a published folder, or None if there is no such folder."""
    if not (executable := installed(folder)):
        return None
    return probe(executable, (read_record(folder / MANIFEST) or {}).get("origin", folder.name))


def locked(path: Path, report: Report) -> AbstractContextManager[object]:
    """Take the lock for `path`, until the returned context ends or this process dies."""
    from filelock import FileLock, Timeout

    lock = FileLock(path.with_name(f".{path.name}.lock"), mode=0o666)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return lock.acquire(timeout=0)
        except Timeout:
            report("Waiting for another process to finish installing llama.cpp")
            return lock.acquire()
    except OSError as error:
        raise EngineError(
            f"cannot install llama.cpp in {path.parent}: {error.strerror}; make DROVER_HOME "
            "writable, or set DROVER_LLAMA_SERVER to a llama-server binary"
        ) from None


def install_once(folder: Path, fill: Callable[[Path, Path], Contents], report: Report) -> Path:
    """The folder's llama-server. If there is none yet, `fill(target, scratch)` installs it."""
    with locked(folder, report):
        if executable := installed(folder):
            return executable
        for leftover in folder.parent.glob(f".{folder.name}.*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        with work_folder(folder) as work:
            target, scratch = work / "engine", work / "scratch"
            target.mkdir()
            scratch.mkdir()
            executable = write_manifest(target, fill(target, scratch))
            target.rename(folder)
        report(f"Installed llama.cpp in {folder}")
        return folder / executable


@contextmanager
def work_folder(folder: Path) -> Iterator[Path]:
    """A temporary folder beside `folder`. Its name is unique, as a killed install may linger."""
    work = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        work.mkdir(parents=True)
        yield work
    except OSError as error:
        raise EngineError(
            f"cannot put llama.cpp in {folder}: {error}; check the space and permissions there"
        ) from None
    finally:
        shutil.rmtree(work, ignore_errors=True)


def write_manifest(target: Path, contents: Contents) -> Path:
    """Prove that the engine runs and write its manifest. Returns its path within the folder."""
    build = read_version(contents.executable)
    executable = contents.executable.relative_to(target)
    manifest = {
        "origin": contents.origin,
        "build": build,
        "executable": str(executable),
        "sources": dict(contents.sources),
    }
    write_record(target / MANIFEST, manifest)
    return executable
