"""Debian's llama.cpp, unpacked with its own C library so that it runs on any Linux.

    bin/NAME      a launcher script
    libexec/NAME  the program
    lib/          libraries, ggml's back ends, and the loader once under each program's name

ggml looks for back ends beside the running executable, which here is the loader.
"""

import platform
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from serve_app.config.temp_folder import is_full, no_room, temporary_folder
from serve_app.engine.build.binary import RPC_NAMES, TOOLS
from serve_app.engine.build.commands import run
from serve_app.engine.install.apt import PrivateApt, debian_mirrors, system_sources
from serve_app.engine.install.folder import Contents, Report
from serve_app.errors import EngineError

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_SUITE = "testing"
_APT_BYTES = 256 * 2**20
_PACKAGES = (
    "llama.cpp-tools",
    "llama.cpp-tools-extra",
    "libggml0-backend-rpc",
    # BLAS reads long prompts two to three times as fast. Its OpenMP variant shares the engine's
    # threads, where the default one would start more.
    "libggml0-backend-blas",
    "libopenblas0-openmp",
)
_LAUNCHER = """#!/bin/sh
self=$0
if [ -L "$self" ]; then self=$(readlink -f -- "$self"); fi
case $self in */*) root=${self%/*}/.. ;; *) root=.. ;; esac
exec "$root/lib/NAME" --library-path '$ORIGIN/../lib' "$root/libexec/NAME" "$@"
"""


def _os_release() -> dict[str, str]:
    try:
        return platform.freedesktop_os_release()
    except OSError:
        return {}


def is_debian() -> bool:
    return _os_release().get("ID") == "debian"


def install(target: Path, scratch: Path, report: Report) -> Contents:
    if not is_debian():
        raise EngineError("Debian's llama.cpp can be downloaded only on a Debian host")
    report("Downloading Debian's llama.cpp (about 30 MB)")
    # Not under DROVER_HOME: apt's unprivileged user must reach it, by a plain path.
    what = "Debian's packages and their index"
    with temporary_folder("drover-apt-", what, EngineError) as work:
        work.chmod(0o755)
        try:
            debs = _open_mirror(work).download(_PACKAGES)
        except EngineError as error:
            # apt may blame the mirror or its signature, and it removes what it could not finish.
            if is_full(work, _APT_BYTES):
                raise EngineError(f"{no_room(what, work.parent)}. {error}") from None
            raise
        _unpack(debs, scratch)
    versions = dict(unquote(deb.name).split("_")[:2] for deb in debs)
    return Contents("debian", assemble(scratch, target), versions)


def _open_mirror(work: Path) -> PrivateApt:
    mirrors = debian_mirrors(system_sources(), _os_release().get("VERSION_CODENAME", ""))
    if not mirrors:
        raise EngineError("this system's apt sources name no Debian mirror")
    if not KEYRING.is_file():
        raise EngineError(f"{KEYRING} is missing; install the debian-archive-keyring package")
    errors = []
    for number, mirror in enumerate(mirrors):
        try:
            return _open_suite(work / str(number), mirror)
        except EngineError as error:
            errors.append(error.message)
    raise EngineError("\n".join(errors))


def _open_suite(work: Path, mirror: str) -> PrivateApt:
    apt = PrivateApt(work / "first", mirror, _SUITE, KEYRING)
    try:
        apt.update()
    except EngineError as error:
        if not re.search("NO_PUBKEY|Missing key", error.message):
            raise
        try:
            keyring = _current_keyring(work / "keyring", mirror)
        except EngineError:
            raise error from None
        apt = PrivateApt(work / "second", mirror, _SUITE, keyring)
        apt.update()
    return apt


def _current_keyring(work: Path, mirror: str) -> Path:
    """Fetch newer keys from the stable release, whose signature the host's keys can check."""
    apt = PrivateApt(work, mirror, "stable", KEYRING)
    apt.update()
    _unpack(apt.download(["debian-archive-keyring"]), work / "root")
    return _find(work / "root", ["debian-archive-keyring.gpg"])


def _unpack(debs: Iterable[Path], root: Path) -> None:
    for deb in debs:
        run(["dpkg-deb", "--extract", deb, root], f"unpacking {deb.name}")


def assemble(root: Path, target: Path) -> Path:
    """Lay out the programs of an unpacked package tree, and the libraries they need."""
    programs = [_find(root, [name]) for name in TOOLS] + [_find(root, RPC_NAMES)]
    loader = _find(root, ["ld-linux*.so.*", "ld64.so.*"])
    back_ends = sorted(root.rglob("libggml-*.so"))
    for name in ("bin", "lib", "libexec", "licenses"):
        (target / name).mkdir()
    for library in (*back_ends, *_libraries(root, loader, programs + back_ends)):
        shutil.copyfile(library, target / "lib" / library.name)
    for program in programs:
        shutil.copy(program, target / "libexec")
        shutil.copy(loader, target / "lib" / program.name)
        launcher = target / "bin" / program.name
        launcher.write_text(_LAUNCHER.replace("NAME", program.name))
        shutil.copymode(program, launcher)
    for notice in root.glob("usr/share/doc/*/copyright"):
        shutil.copyfile(notice, target / "licenses" / notice.parent.name)
    return target / "bin/llama-server"


def _find(root: Path, patterns: Iterable[str]) -> Path:
    for pattern in patterns:
        for path in sorted(root.rglob(pattern)):
            inside = path.resolve().is_relative_to(root.resolve())
            if inside and path.is_file() and "bash-completion" not in path.parts:
                return path
    raise EngineError(f"Debian's packages no longer hold {' or '.join(patterns)}")


def _libraries(root: Path, loader: Path, users: Iterable[Path]) -> set[Path]:
    """Every library that the loader picks for these files. None may be the host's."""
    # Relative, because a search path cannot hold the ':' that DROVER_HOME may.
    folders = sorted({f"./{path.parent.relative_to(root)}" for path in root.rglob("lib*.so*")})
    found = set()
    for user in users:
        argv = [str(loader), "--library-path", ":".join(folders), "--list", str(user)]
        listing = run(argv, f"listing {user.name}'s libraries", cwd=root)
        for name, where in re.findall(r"(?m)^\s*(lib\S+) => (.*?)(?: \(0x\w+\))?$", listing):
            if not where.startswith("./"):
                raise EngineError(f"{user.name} needs {name}, which Debian's packages lack")
            found.add(root / where)
    return found
