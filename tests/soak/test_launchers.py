"""`drover serve` and `drover batch` in the cases that need a cluster of their own."""

import os
import ssl
import subprocess

import httpx
import psutil
import pytest
import yaml

from serve_app.cluster.launcher.local_node import free_port
from tests.support import assets, lavapipe
from tests.support.api_clients import Clients
from tests.support.batches import read_results
from tests.support.cluster import BIN, ROOT, alive, ingress_app, model_app
from tests.support.examples import examples, run_shell
from tests.support.overload import overloaded, replicas
from tests.support.packaging import install, repository, visit
from tests.support.waiting import until


def test_with_a_certificate_it_speaks_only_tls(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    names = ["-subj", "/CN=drover", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", *names]
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = {"ssl_keyfile": str(key), "ssl_certfile": str(certificate)}
    config = {
        "http_options": {"host": "127.0.0.1", "port": port} | tls,
        "applications": [ingress_app(), model_app("chat")],
    }
    (tmp_path / "tls.yaml").write_text(yaml.safe_dump(config))
    command = [BIN / "drover", "serve", tmp_path / "tls.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            url = f"https://127.0.0.1:{port}/v1"
            assert url in next(line for line in launcher.stdout if "serving" in line)
            family = psutil.Process(launcher.pid).children(recursive=True)
            trust = ssl.create_default_context(cafile=certificate)
            body = {"model": "chat", "prompt": "a", "max_tokens": 1}
            reply = httpx.post(f"{url}/completions", json=body, verify=trust, trust_env=False)
            assert reply.status_code == 200
        finally:
            launcher.terminate()
    assert launcher.returncode == 0
    assert not any(alive(process.pid) for process in family)


def test_the_default_config_scales_up_before_it_has_a_spare_worker(tmp_path):
    config, port = yaml.safe_load((ROOT / "configs/default.yaml").read_text()), free_port()
    config["http_options"]["port"] = port
    (tmp_path / "default.yaml").write_text(yaml.safe_dump(config))
    command = [BIN / "drover", "serve", tmp_path / "default.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            next(line for line in launcher.stdout if "serving" in line)
            clients = Clients(f"http://127.0.0.1:{port}", model="smollm2")
            with overloaded(clients):
                until(lambda: replicas(clients) == 2)
        finally:
            launcher.terminate()


def test_a_batch_with_a_config_starts_and_ends_its_own_cluster(tmp_path):
    before = set(psutil.pids())
    script = examples("jobs.md")["config"].replace("8000", str(free_port()))
    run_shell(script, tmp_path, os.environ)
    (result,) = read_results(tmp_path / "night.out.jsonl")
    assert result["response"]["body"]["choices"][0]["text"]
    left = [p for p in psutil.process_iter(["name"]) if p.pid not in before and alive(p.pid)]
    assert not [p for p in left if p.info["name"].startswith(("ray", "gcs", "llama", "haproxy"))]


def test_from_a_git_url_with_the_other_engine_build(tmp_path, chat_gguf):
    drover = install(tmp_path / "env", f"git+{repository(tmp_path / 'source').as_uri()}")
    engine = assets.binary("conda-forge")
    assert engine.build in visit(tmp_path, drover, chat_gguf, DROVER_LLAMA_SERVER=str(engine.path))


@pytest.mark.timeout(900)
def test_with_no_config_it_finds_the_gpu_and_leaves_room_for_a_second_model(chat_gguf):
    assets.gpu_binary()
    port, env = free_port(), os.environ | lavapipe.environment()
    command = [BIN / "drover", "serve", "--model", chat_gguf, "--port", str(port)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            next(line for line in launcher.stdout if "serving" in line)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=400) as http:
                body = {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
                assert "Paris" in http.post("/v1/completions", json=body).text
                status = http.get("/status").json()
        finally:
            launcher.terminate()
    ((model,), (node,)) = status["models"], status["nodes"]
    (replica,) = model["replicas"]
    assert (model["context"], replica["processes"][0]["gpus"]) == (8192, ["0"])
    assert replica["memory"]["gpu"] > chat_gguf.stat().st_size
    assert (node["gpus"], node["free_gpus"]) == (1, 0) and node["free_cpus"] >= 1
