import os
import pickle

import pytest

from serve_app.engine.build.binary import Device, cpu_features, devices, probe
from serve_app.engine.install import debian
from serve_app.engine.install.folder import Contents
from serve_app.engine.install.quantize import quantize
from serve_app.errors import EngineError
from tests.support.installs import isolate, program, server_script


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return isolate(monkeypatch, tmp_path / "home")


@pytest.fixture
def server(tmp_path):
    return program(tmp_path / "bin/llama-server")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    monkeypatch.setenv("STUB_LOG", str(tmp_path / "calls"))
    return lambda: (tmp_path / "calls").read_text().split()


def test_a_binary_is_asked_once_until_it_changes(server, calls):
    for _ in range(2):
        binary = probe(server, "PATH")
        assert (binary.build, set(binary.flags)) == ("1 (stub)", {"-m", "--model"})
        assert cpu_features(binary) == {"SSE3"}
    assert calls() == ["--version", "--help", "-m"]
    program(server, server_script("2 (stub)"))
    os.utime(server, (1, 1))
    assert probe(server, "PATH").build == "2 (stub)"


def test_another_cpu_sharing_the_home_asks_for_itself(server, calls, monkeypatch):
    binary = probe(server, "PATH")
    cpu_features(binary)
    monkeypatch.setattr("serve_app.engine.build.binary.cpu_flags", lambda: {"other"})
    cpu_features(binary)
    assert calls().count("-m") == 2


def test_a_damaged_or_unwritable_cache_changes_nothing(server, home, monkeypatch):
    expected = probe(server, "PATH")
    for record in (home / "probes").iterdir():
        record.write_bytes(b"\xff{")
    assert probe(server, "PATH") == expected
    monkeypatch.setenv("DROVER_HOME", str(server / "not-a-folder"))
    assert {probe(server, "PATH")} == {pickle.loads(pickle.dumps(expected))}


def test_builds_that_do_not_know_their_version_differ_by_their_flags(tmp_path):
    script = server_script("0 (unknown)")
    one = probe(program(tmp_path / "one", script), "PATH")
    other = probe(program(tmp_path / "other", script.replace("--model", "--newer")), "PATH")
    assert one.build != other.build


def test_a_probe_ignores_the_variables_that_act_as_flags(server, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_HF_REPO", "some/model")
    assert cpu_features(probe(server, "PATH")) == {"SSE3"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#!/bin/sh\necho 'libgomp.so.1: not found' >&2; exit 127", "code 127\n  libgomp.so.1"),
        ("#!/bin/sh\nulimit -c 0; kill -ILL $$", "Illegal instruction"),
        ("#!/bin/sh\necho hello", "is not llama-server"),
        ("built for another machine", "Exec format error"),
    ],
)
def test_a_binary_that_cannot_run_says_why(server, text, message):
    with pytest.raises(EngineError, match=message) as caught:
        probe(program(server, text), "PATH")
    assert "DROVER_LLAMA_SERVER" in caught.value.message


def test_devices_are_those_seen_under_the_given_environment(server):
    binary = probe(server, "PATH")
    assert devices(binary, {}) == []
    assert devices(binary, {"STUB_GPU": "L4"}) == [Device("CUDA0", "L4", 2 << 30, 1 << 30)]


@pytest.mark.parametrize(
    "place", ["bin/rpc-server", "bin/llama-rpc-server", "libexec/arch/llama/bin/ggml-rpc-server"]
)
def test_the_rpc_server_is_found_under_any_name_through_a_link(server, tmp_path, place):
    (tmp_path / "link").symlink_to(server)
    binary = probe(tmp_path / "link", "PATH")
    with pytest.raises(EngineError, match=r"has no rpc-server.*GGML_RPC"):
        binary.tool("rpc-server")
    rpc = program(tmp_path / place)
    assert binary.tool("rpc-server") == rpc


def test_a_failed_quantization_leaves_nothing(server, tmp_path):
    program(server.with_name("llama-quantize"), '#!/bin/sh\necho half > "$2"; echo full; exit 1')
    (out := tmp_path / "out").mkdir()
    with pytest.raises(EngineError, match=r"in\.gguf to Q8_0 exited with code 1\n  full"):
        quantize(probe(server, "PATH"), tmp_path / "in.gguf", out / "q.gguf", "Q8_0")
    assert list(out.iterdir()) == []


def test_a_managed_quantizer_stands_in_for_a_missing_one(server, tmp_path, monkeypatch):
    def install(target, scratch, report):
        program(target / "llama-quantize", '#!/bin/sh\necho "$3" > "$2"')
        return Contents("debian", program(target / "llama-server"), {})

    monkeypatch.setattr(debian, "is_debian", lambda: True)
    monkeypatch.setattr(debian, "install", install)
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(server))
    job = (probe(server, "PATH"), tmp_path / "in.gguf", tmp_path / "q.gguf", "Q4_0")
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    with pytest.raises(EngineError, match=r"has no llama-quantize.*DROVER_OFFLINE"):
        quantize(*job)
    monkeypatch.delenv("DROVER_OFFLINE")
    quantize(*job)
    assert (tmp_path / "q.gguf").read_text() == "Q4_0\n"
