"""Both managed builds, as `make setup` installed them."""

import json
import os
import shutil
import subprocess
import tarfile
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import gguf
import psutil
import pytest

from serve_app.cluster.launcher.local_node import free_port
from serve_app.engine.build.binary import TOOLS, cpu_features, probe, vector_warning
from serve_app.engine.hardware import resources
from serve_app.engine.install.export import export_engine
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.quantize import quantize
from serve_app.engine.options.arguments import environment
from serve_app.errors import EngineError
from tests.support.engines import make_plan
from tests.support.installs import isolate, managed_engine


@pytest.fixture(scope="module")
def debian():
    return managed_engine("debian")


@pytest.fixture(scope="module")
def conda():
    return managed_engine("conda-forge")


@contextmanager
def running(argv, env, port):
    process = psutil.Popen(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while port not in {item.laddr.port for item in process.net_connections("tcp")}:
            assert process.poll() is None
            time.sleep(0.01)
        yield process
    finally:
        process.kill()
        process.wait()


def capital_of_france(port):
    body = json.dumps({"prompt": "The capital of France is", "n_predict": 2, "temperature": 0})
    while True:
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("POST", "/completion", body)
        reply = connection.getresponse()
        answer = json.load(reply)
        connection.close()
        if reply.status != 503:
            return answer["content"]
        time.sleep(0.02)


def serving(binary, model, port, *extra):
    argv = [binary.path, "-m", model, "-c", "256", "-t", "1", "--port", str(port), *extra]
    return running(argv, dict(binary.env), port)


def test_each_build_describes_itself(each_engine):
    assert {"-m", "--model", "--ctx-size", "-np", "--list-devices"} <= set(each_engine.flags)
    assert all(each_engine.tool(name).is_file() for name in TOOLS)
    assert cpu_features(each_engine) & {"SSE3", "NEON"}


def test_debians_build_uses_the_vector_units(debian):
    assert ("AVX2" in cpu_features(debian)) == ("avx2" in resources.cpu_flags())
    assert vector_warning(debian) is None


def test_conda_forges_baseline_build_is_warned_of(conda, monkeypatch):
    monkeypatch.setattr("serve_app.engine.build.binary.cpu_flags", lambda: {"avx", "avx2"})
    assert "unused (AVX, AVX2)" in vector_warning(conda)


def test_each_build_quantizes(each_engine, embed_gguf, tmp_path):
    quantize(each_engine, embed_gguf, tmp_path / "a b.gguf", "Q8_0")
    types = {tensor.tensor_type for tensor in gguf.GGUFReader(tmp_path / "a b.gguf").tensors}
    assert gguf.GGMLQuantizationType.Q8_0 in types
    assert (tmp_path / "a b.gguf").stat().st_size < embed_gguf.stat().st_size


def test_debians_build_keeps_to_its_threads(debian, chat_gguf):
    argv = [debian.tool("llama-bench"), "-m", chat_gguf, "-t", "1", "-p", "32", "-n", "2"]
    # BLAS takes its threads from the environment that Drover gives every engine.
    env = environment(make_plan(debian, plan={"threads": 1}), os.environ | {"OMP_NUM_THREADS": "8"})
    process = psutil.Popen([*argv, "-r", "1", "--no-warmup"], env=env, stdout=subprocess.DEVNULL)
    threads = []
    while process.poll() is None:
        with suppress(psutil.Error):
            threads.append(process.num_threads())
        time.sleep(0.005)
    assert (process.returncode, max(threads)) == (0, 1)


def test_an_export_runs_read_only_from_path_on_its_own_libraries(
    debian, chat_gguf, tmp_path, monkeypatch
):
    export_engine(debian, tmp_path / "exported")
    folder = (tmp_path / "exported").rename(tmp_path / "moved: it's $here")
    files = sorted(folder.rglob("*"))
    for path in (folder, *files):
        path.chmod(path.stat().st_mode & ~0o222)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/llama-server").symlink_to(f"../{folder.name}/bin/llama-server")
    isolate(monkeypatch, tmp_path / "empty")
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    binary, port = find_engine(), free_port()
    assert (binary.origin, binary.build) == ("PATH", debian.build)
    assert binary.tool("rpc-server").is_relative_to(folder)
    with serving(binary, chat_gguf, port) as process:
        assert "Paris" in capital_of_france(port)
        assert (process.name(), process.children()) == ("llama-server", [])
        libraries = {Path(item.path) for item in process.memory_maps() if ".so" in item.path}
    assert {path.parent for path in libraries} == {folder / "lib"}
    assert sorted(folder.rglob("*")) == files
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(folder))
    assert cpu_features(find_engine()) == cpu_features(debian)


def test_debians_rpc_server_computes_for_its_llama_server(debian, chat_gguf):
    rpc_port = free_port()
    rpc = [debian.tool("rpc-server"), "-H", "127.0.0.1", "-p", str(rpc_port), "-t", "1"]
    with running(rpc, {}, rpc_port) as worker:
        port = free_port()
        with serving(debian, chat_gguf, port, "--rpc", f"127.0.0.1:{rpc_port}", "-ngl", "99"):
            assert "Paris" in capital_of_france(port)
            assert worker.memory_info().rss > chat_gguf.stat().st_size / 2


def test_a_real_archive_runs_with_its_libraries_beside_it(conda, tmp_path, monkeypatch):
    # With no ../lib to find, conda-forge's program depends on the path that we give it.
    prefix, app = conda.path.parent.parent, tmp_path / "app"
    app.mkdir()
    shutil.copy(conda.path, app)
    for line in subprocess.check_output(["ldd", conda.path], text=True).splitlines():
        name, _, where = line.strip().rpartition(" (")[0].partition(" => ")
        if Path(where).is_relative_to(prefix) and "mkl" not in name:
            shutil.copy(where, app / name)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(prefix / "lib"))  # MKL is too large to copy.
    with tarfile.open(tmp_path / "llama.tar.gz", "w:gz", compresslevel=0) as tar:
        tar.add(app, "llama-b1")
    isolate(monkeypatch, tmp_path / "home")
    for source in (app / "llama-server", tmp_path / "llama.tar.gz"):
        monkeypatch.setenv("DROVER_LLAMA_SERVER", str(source))
        binary = find_engine()
        assert binary.build == conda.build
        listing = subprocess.check_output(["ldd", binary.path], env=binary.env, text=True)
        assert f"=> {binary.path.parent}/libllama.so" in listing
    exported = export_engine(probe(app / "llama-server", "PATH"), tmp_path / "out")
    assert probe(exported, "PATH").flags == conda.flags


def test_a_build_whose_libraries_lie_elsewhere_is_not_exported(conda, tmp_path):
    (tmp_path / "usr/bin").mkdir(parents=True)
    (tmp_path / "usr/lib").symlink_to(conda.path.parent.parent / "lib")
    binary = probe(Path(shutil.copy(conda.path, tmp_path / "usr/bin")), "PATH")
    with pytest.raises(EngineError, match=r"needs libllama.*not beside it"):
        export_engine(binary, tmp_path / "out")
