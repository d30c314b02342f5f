"""Writes a bundle in a temporary folder, and publishes it by one rename."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from serve_app.cli.output import say, warn
from serve_app.config.bundle import FORMAT, MANIFEST, BundledModel, File, Manifest, this_platform
from serve_app.config.checksum import sha256_of
from serve_app.config.units import human
from serve_app.engine.build.binary import Binary
from serve_app.engine.install.estimator import PROGRAM, estimator
from serve_app.engine.install.export import export_engine
from serve_app.errors import ConfigError, DroverError
from serve_app.store import disk
from serve_app.store.bundled import bundle_key
from serve_app.store.parts import ModelPart
from serve_app.store.request import ModelFiles
from serve_app.store.verify import Shards

SUMS = "SHA256SUMS"


def check_target(target: Path) -> None:
    """A bundle is never changed in place: replicas may be running from it."""
    if os.path.ismount(target):
        raise ConfigError(f"{target} is a mount point; name a new folder inside it")
    if os.path.isfile(target) or disk.children(target):  # noqa: PTH113 - never raises
        raise ConfigError(f"{target} already exists and is not an empty folder; name a new one")


def pack(
    target: Path, engines: Mapping[str, Binary], found: Mapping[ModelPart, ModelFiles]
) -> None:
    """`engines` is keyed by `cpu` and `gpu`."""
    with _draft_folder(target) as work:
        sizes = {
            file.path.resolve(): file.size
            for one in found.values()
            for file in one.shards + one.projector
        }
        disk.require_space(work, sum(sizes.values()), "the copy of the models")
        servers = _copy_engines(work, engines)
        models = _copy_models(work, found)
        say("computing checksums")
        names = contents(work)
        links = {
            name: str((work / name).readlink()) for name in names if (work / name).is_symlink()
        }
        files = {name: _seal(work / name) for name in names if name not in links}
        manifest = Manifest(
            format=FORMAT,
            platform=this_platform(),
            engines=servers,
            models=models,
            files=files,
            links=links,
        )
        (work / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
        listed = files | {MANIFEST: _seal(work / MANIFEST)}
        (work / SUMS).write_bytes(b"".join(_sum_line(*item) for item in listed.items()))
        _seal(work / SUMS)
        for folder, _, _ in os.walk(work):
            Path(folder).chmod(0o755)


def contents(folder: Path) -> list[str]:
    """The files and links of a bundle's engines and models."""
    paths = (path for part in ("engines", "models") for path in (folder / part).rglob("*"))
    return sorted(str(p.relative_to(folder)) for p in paths if p.is_symlink() or not p.is_dir())


@contextmanager
def _draft_folder(target: Path) -> Iterator[Path]:
    lock = target.with_name(f".{target.name}.lock")
    work = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                for path in disk.children(target.parent):  # Remove killed exports' drafts.
                    if re.fullmatch(rf"\.{re.escape(target.name)}\.\w{{8}}\.partial", path.name):
                        shutil.rmtree(path, ignore_errors=True)
                work.mkdir()
                yield work
                work.rename(target)
            finally:
                shutil.rmtree(work, ignore_errors=True)
                lock.unlink(missing_ok=True)
    except Timeout:
        raise DroverError(f"another export to {target} is running; wait for it") from None
    except OSError as error:
        raise DroverError(
            f"cannot write the bundle {target}: {error.strerror or error}; check the space and "
            f"permissions in {target.parent}"
        ) from None


def _copy_engines(work: Path, engines: Mapping[str, Binary]) -> dict[str, str]:
    copies: dict[Path, str] = {}
    for kind, binary in engines.items():
        if binary.path not in copies:
            say(f"copying llama.cpp {binary.build} ({binary.origin})")
            server = export_engine(binary, work / "engines" / kind)
            copies[binary.path] = str(server.relative_to(work))
    for kind, binary in engines.items():
        if not (other := estimator(binary, say)):
            warn(f"the bundle gets no {PROGRAM}, so its nodes cannot size models with it")
        elif other.path not in copies:
            say(f"copying llama.cpp {other.build} ({other.origin}), for its {PROGRAM}")
            server = export_engine(other, work / "engines" / f"estimator-{kind}")
            copies[other.path] = str(server.relative_to(work))
    return {kind: copies[binary.path] for kind, binary in engines.items()}


def _copy_models(work: Path, found: Mapping[ModelPart, ModelFiles]) -> dict[str, BundledModel]:
    copies: dict[tuple[Path, ...], list[str]] = {}

    def copy(shards: Shards) -> list[str]:
        same = tuple(file.path.resolve() for file in shards)
        if shards and same not in copies:
            # Names are kept, since llama.cpp finds the other shards by them.
            folder = Path("models", str(len(copies) + 1))
            (work / folder).mkdir(parents=True)
            for file in shards:
                say(f"copying {file.path.name} ({human(file.size)})")
                shutil.copyfile(file.path, work / folder / file.path.name)
            copies[same] = [str(folder / file.path.name) for file in shards]
        return copies.get(same, [])

    return {
        bundle_key(part): BundledModel(
            source=str(part.source),
            commit=one.commit,
            shards=copy(one.shards),
            projector=copy(one.projector),
        )
        for part, one in found.items()
    }


def _seal(path: Path) -> File:
    """Flushes the file, makes it readable by every user, and returns its manifest entry."""
    status = path.stat()
    executable = bool(status.st_mode & 0o100)
    path.chmod(0o755 if executable else 0o644)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return File(size=status.st_size, sha256=sha256_of(path), executable=executable)


def _sum_line(name: str, file: File) -> bytes:
    escaped = name.replace("\\", "\\\\").replace("\n", "\\n")
    mark = "" if escaped == name else "\\"  # How sha256sum announces escapes.
    return os.fsencode(f"{mark}{file.sha256}  {escaped}\n")
