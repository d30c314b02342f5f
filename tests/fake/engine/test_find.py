import json
import os
import platform
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.engine.install import debian
from serve_app.engine.install.export import export_engine
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.folder import MANIFEST, engines_folder, install_once
from serve_app.errors import EngineError
from tests.support.installs import conda_channel, isolate, managed_engine, program, stub_installer
from tests.support.releases import Machine

STALLED_INSTALLER = """
import pathlib, subprocess, sys
from serve_app.engine.install.folder import install_once
def fill(target, scratch):
    (target / "half").touch()
    subprocess.Popen(["cat"], close_fds=False)
    print("installing", flush=True)
    sys.stdin.read()
install_once(pathlib.Path(sys.argv[1]), fill, print)
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(debian, "is_debian", lambda: True)
    monkeypatch.setattr(debian, "install", stub_installer("debian"))
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "")
    Machine(monkeypatch, tmp_path / "root")
    conda_channel(monkeypatch, tmp_path / "channel", {"cpu_mkl_0": [], "cuda129_1": ["__cuda"]})
    return isolate(monkeypatch, tmp_path / "a home")


def fail(*_, **__):
    raise EngineError("the mirror is down")


def test_the_variable_beats_path_which_beats_a_managed_engine(tmp_path, monkeypatch):
    assert find_engine().origin == "debian"
    on_path, named = program(tmp_path / "bin/llama-server"), program(tmp_path / "my/llama-server")
    monkeypatch.setenv("PATH", str(on_path.parent), prepend=os.pathsep)
    assert (find_engine().origin, find_engine(gpu=True).path) == ("PATH", on_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for value in (named, named.parent, "~/my/llama-server", f" {named}\n", named.as_uri()):
        monkeypatch.setenv("DROVER_LLAMA_SERVER", str(value))
        assert (find_engine().origin, find_engine().path) == ("DROVER_LLAMA_SERVER", named)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("{}/absent", "has no llama-server"),
        ("{}", "has no llama-server"),
        ("{}/plain", "chmod"),
        ("{}/absent.zip", "No such file"),
        ("s3://bucket/llama.zip", "local path, or an http"),
    ],
)
def test_a_wrong_variable_is_an_error_and_not_a_fallback(tmp_path, monkeypatch, value, message):
    (tmp_path / "plain").touch()
    monkeypatch.setenv("DROVER_LLAMA_SERVER", value.format(tmp_path))
    with pytest.raises(EngineError, match=message):
        find_engine()


def test_the_fallback_stays_once_it_is_chosen(monkeypatch):
    reports = []
    with monkeypatch.context() as broken:
        broken.setattr(debian, "install", fail)
        assert find_engine(report=reports.append).origin == "conda-forge"
    assert "the mirror is down" in reports[0]
    assert managed_engine("debian").origin == "debian"
    assert find_engine().origin == "conda-forge"
    shutil.rmtree(engines_folder())
    assert find_engine().origin == "debian"


def test_installing_the_other_build_does_not_make_it_the_default():
    managed_engine("conda-forge")
    assert find_engine().origin == "debian"


async def test_other_systems_get_conda_forges_cpu_build_even_with_a_driver(monkeypatch):
    monkeypatch.setattr(debian, "is_debian", lambda: False)
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "12.9")
    assert find_engine().build == "7 (cpu_mkl_0)"
    folder = engines_folder() / "conda-forge"
    assert (folder / "prefix.txt").read_text() == str(folder)


def test_gpu_replicas_get_the_cuda_build_or_a_reason(monkeypatch):
    with pytest.raises(EngineError, match="no NVIDIA driver"):
        find_engine(gpu=True)
    monkeypatch.setenv("CONDA_OVERRIDE_CUDA", "12.9")
    assert find_engine(gpu=True).build == "7 (cuda129_1)"
    assert find_engine().origin == "debian"


def test_when_both_installs_fail_both_causes_are_given(tmp_path, monkeypatch):
    monkeypatch.setattr(debian, "install", fail)
    (tmp_path / "channel/noarch/llama.cpp-7-cpu_mkl_0.tar.bz2").write_text("damaged")
    with pytest.raises(EngineError, match=r"(?s)mirror is down.*conda-forge.*DROVER_LLAMA_SERVER"):
        find_engine()
    assert [path for path in engines_folder().iterdir() if path.suffix != ".lock"] == []


def test_nothing_is_installed_offline_or_when_only_looking(home, monkeypatch):
    with pytest.raises(EngineError, match="not installed"):
        find_engine(install=False)
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    for gpu in (False, True):
        with pytest.raises(EngineError, match=r"not installed in .*a home.*DROVER_OFFLINE"):
            find_engine(gpu=gpu)
    assert not home.exists()


def test_an_installed_engine_needs_no_network_lock_or_installer(monkeypatch):
    first = find_engine()
    monkeypatch.setattr(debian, "install", fail)
    monkeypatch.setattr("filelock.FileLock", fail)
    assert find_engine() == find_engine(install=False) == first
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    assert find_engine() == first


def test_a_home_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("DROVER_HOME", str(program(tmp_path / "file") / "home"))
    with pytest.raises(EngineError, match="make DROVER_HOME writable"):
        find_engine()


def test_each_architecture_has_its_own_engine(monkeypatch):
    first = find_engine()
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert find_engine().path != first.path
    assert first.path.exists()


def test_a_damaged_or_newer_install_is_reported_and_not_replaced():
    binary = find_engine()
    binary.path.unlink()
    with pytest.raises(EngineError, match="damaged; delete"):
        find_engine()
    (engines_folder() / "debian" / MANIFEST).write_text(json.dumps({"format": 2}))
    with pytest.raises(EngineError, match="newer Drover"):
        find_engine()


def test_an_engine_that_does_not_run_is_never_published(home):
    def fill(target, scratch):
        contents = stub_installer("debian")(target, scratch)
        program(contents.executable, "#!/bin/sh\nexit 3")
        return contents

    with pytest.raises(EngineError, match="code 3"):
        install_once(home / "engine", fill, print)
    assert not (home / "engine").exists()


def test_racing_replicas_install_once(monkeypatch):
    installs, waiting = [], threading.Semaphore(0)

    def install(target, scratch, report):
        installs.append(target)
        assert all(waiting.acquire(timeout=20) for _ in range(3))
        return stub_installer("debian")(target, scratch)

    def find(_):
        return find_engine(report=lambda text: text.startswith("Waiting") and waiting.release())

    monkeypatch.setattr(debian, "install", install)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(find, range(4)))) == len(installs) == 1


def test_a_killed_installer_wedges_nothing_and_leaves_nothing():
    argv = [sys.executable, "-c", STALLED_INSTALLER, engines_folder() / "debian"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as installer:
        assert installer.stdout.readline() == b"installing\n"
        with pytest.raises(EngineError, match="not installed"):
            find_engine(install=False)
        assert find_engine(report=lambda _: installer.kill()).origin == "debian"
    assert list(engines_folder().rglob("half")) == []


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path):
    out = tmp_path / "bundle/engine"
    assert export_engine(managed_engine("conda-forge"), out) == out / "bin/llama-server"
    assert export_engine(find_engine(), out).read_text() == find_engine().path.read_text()
    assert not (out / "prefix.txt").exists()
    with pytest.raises(EngineError, match="holds other files"):
        export_engine(find_engine(), out.parent)
    with pytest.raises(EngineError, match="into itself"):
        export_engine(find_engine(), engines_folder() / "debian/copy")
    assert list(out.parent.iterdir()) == [out]


def test_a_wrapper_script_cannot_be_exported(tmp_path, monkeypatch):
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(program(tmp_path / "wrapper")))
    with pytest.raises(EngineError, match=r"cannot export.*release archives"):
        export_engine(find_engine(), tmp_path / "out")
    assert not (tmp_path / "out").exists()
