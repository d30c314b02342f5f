"""Stand-ins for what engines are installed from: programs, archives and a conda channel."""

import hashlib
import io
import json
import os
import shutil
import tarfile
import zipfile

from serve_app.config.home import offline
from serve_app.engine.install import conda
from serve_app.engine.install.folder import Contents, not_installed
from serve_app.engine.install.sources import Source

SERVER = """#!/bin/sh
[ -z "$STUB_LOG" ] || echo "$1" >> "$STUB_LOG"
case $1 in
--version) echo 'version: BUILD' >&2 ;;
--help) echo '-m,    --model FNAME   the model' ;;
--list-devices) [ -z "$STUB_GPU" ] || echo "  CUDA0: $STUB_GPU (2048 MiB, 1024 MiB free)" ;;
*) echo "system_info: n_threads = 1 / 1 | CPU : SSE3 = 1 | ${LLAMA_ARG_HF_REPO:+LEAK = 1 |}" ;;
esac
"""


ESTIMATOR = "#!/bin/sh\necho '-fitp, --fit-print [on|off]'\n"


def server_script(build="1 (stub)"):
    return SERVER.replace("BUILD", build)


def program(path, text=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text or server_script())
    path.chmod(0o755)
    return path


def stub_installer(origin, build="1 (stub)", estimator=True):
    def install(target, scratch, *_, **__):
        if estimator:
            program(target / "bin/llama-fit-params", ESTIMATOR)
        return Contents(origin, program(target / "bin/llama-server", server_script(build)), {})

    return install


def isolate(monkeypatch, home):
    """An empty DROVER_HOME, no engine named or on PATH, and nothing forbidding an install."""
    monkeypatch.setenv("DROVER_HOME", str(home))
    for name in ("DROVER_LLAMA_SERVER", "DROVER_LLAMA_SERVER_SHA256", "DROVER_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DROVER_LLAMA_RELEASES", "off")
    monkeypatch.setenv("no_proxy", "*")
    path = [part for part in os.get_exec_path() if not shutil.which("llama-server", path=part)]
    monkeypatch.setenv("PATH", os.pathsep.join(path))
    return home


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def pack(path, files, links=()):
    """A .zip or .tar.* of {name: text}, then of (name, target) links."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
            for name, target in links:
                info = zipfile.ZipInfo(name)
                info.external_attr = 0o120777 << 16
                archive.writestr(info, target)
        return path
    with tarfile.open(path, f"w:{path.suffix[1:]}") as tar:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(text.encode()), 0o4755
            tar.addfile(info, io.BytesIO(text.encode()))
        for name, target in links:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.SYMTYPE, target
            tar.addfile(info)
    return path


def conda_channel(monkeypatch, folder, builds, version="7"):
    """Stand a local channel in for conda-forge. `builds` maps build strings to dependencies."""
    (folder / "noarch").mkdir(parents=True)
    packages = {}
    for number, (build, depends) in enumerate(builds.items()):
        index = {
            "name": "llama.cpp",
            "version": version,
            "build": build,
            "build_number": number,
            "depends": depends,
            "subdir": "noarch",
            "noarch": "generic",
        }
        files = {
            "info/index.json": json.dumps(index),
            "info/files": "bin/llama-server\nprefix.txt\n",
            "info/has_prefix": "/opt/placeholder text prefix.txt\n",
            "bin/llama-server": server_script(f"7 ({build})"),
            "prefix.txt": "/opt/placeholder",
        }
        file = pack(folder / f"noarch/llama.cpp-{version}-{build}.tar.bz2", files)
        packages[file.name] = {**index, "sha256": sha256(file), "size": file.stat().st_size}
    repodata = {"info": {"subdir": "noarch"}, "packages": packages}
    (folder / "noarch/repodata.json").write_text(json.dumps(repodata))
    monkeypatch.setattr(conda, "CHANNEL", folder.as_uri())


def managed_engine(kind):
    """One particular managed CPU build, installed first if need be."""
    source = Source(kind)
    if offline() and not source.folder.exists():
        raise not_installed(f"the {kind} build of llama.cpp", source.folder)
    return source.install(lambda _: None)
