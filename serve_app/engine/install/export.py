"""Copy an engine to a folder that other nodes can run it from."""

import re
import shutil
import sys
from pathlib import Path

from serve_app.config.records import read_record
from serve_app.engine.build.binary import RPC_NAMES, TOOLS, Binary, library_env
from serve_app.engine.build.commands import run
from serve_app.engine.install.folder import MANIFEST, Contents, work_folder, write_manifest
from serve_app.errors import EngineError


def export_engine(binary: Binary, target: Path) -> Path:
    """Make `target` a copy of the engine, replacing an earlier export. Returns its llama-server."""
    target = target.resolve()
    server = binary.path.resolve()
    source = _managed_folder(server)
    if target == source:
        return server
    if server.is_relative_to(target) or (source and target.is_relative_to(source)):
        raise EngineError(f"cannot export {binary.path} into itself; choose another folder")
    in_use = target.is_file() or (target.is_dir() and any(target.iterdir()))
    if in_use and not read_record(target / MANIFEST):
        raise EngineError(f"{target} already holds other files; choose an empty or new folder")
    with work_folder(target) as work:
        copy = work / "engine"
        if source:
            _copy_tree(source, copy)
            executable = server.relative_to(source)
        else:
            executable = write_manifest(copy, _copy_unmanaged(binary, copy))
        if target.exists():
            target.rename(work / "old")
        copy.rename(target)
    return target / executable


def _managed_folder(server: Path) -> Path | None:
    for folder in server.parents:
        manifest = read_record(folder / MANIFEST)
        if manifest and (folder / str(manifest.get("executable"))).resolve() == server:
            return folder
    return None


def _copy_tree(source: Path, copy: Path) -> None:
    shutil.copytree(source, copy, symlinks=True)
    # Folders copied from a read-only home could be neither renamed nor replaced.
    for path in (copy, *copy.rglob("*")):
        if path.is_dir() and not path.is_symlink():
            path.chmod(0o755)


def _copy_unmanaged(binary: Binary, copy: Path) -> Contents:
    """Copy a static build, or one with its libraries beside it as in llama.cpp's images."""
    server = binary.path.resolve()
    with server.open("rb") as file:
        if sys.platform != "linux" or file.read(4) != b"\x7fELF":
            raise _not_portable(binary, "it is not a Linux executable")
    copy.mkdir()
    for pattern in (*TOOLS[1:], *RPC_NAMES, "lib*.so*"):
        for path in filter(Path.is_file, server.parent.glob(pattern)):
            if path.is_symlink() and path.resolve().parent == server.parent:
                (copy / path.name).symlink_to(path.resolve().name)
            else:
                shutil.copy(path, copy)
    executable = Path(shutil.copy(server, copy / "llama-server"))
    env = {"PATH": "/usr/bin:/bin", "LC_ALL": "C", **library_env(executable)}
    try:
        listing = run(["ldd", executable], "ldd", env=env)
    except EngineError as error:
        if "not a dynamic executable" not in error.message:
            raise _not_portable(binary, error.message) from None
        listing = ""
    for name, where in re.findall(r"(?m)^\s*(lib(?:llama|ggml|mtmd)\S*) => (.*)$", listing):
        if not where.startswith(str(copy)):
            raise _not_portable(binary, f"it needs {name}, which is not beside it")
    return Contents("export", executable, {})


def _not_portable(binary: Binary, why: str) -> EngineError:
    return EngineError(
        f"cannot export {binary.path}: {why}. Use a managed engine, or set DROVER_LLAMA_SERVER "
        "to one of llama.cpp's release archives"
    )
