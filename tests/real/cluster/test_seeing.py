"""The status, the request log and the metrics of a real cluster."""

import json
import os
import subprocess

import httpx
import psutil
import pytest
import ray
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

from serve_app.cluster.launcher.local_node import QUIET
from tests.support import monitoring
from tests.support.api_clients import CHAT, user
from tests.support.cluster import BIN
from tests.support.monitoring import total
from tests.support.waiting import until

PROMPT = "A sentence that no log may hold."


@pytest.fixture(scope="module")
def served(shared):
    reply = shared.clients("team/chat").post(
        CHAT, messages=user(PROMPT), max_tokens=5, ignore_eos=True
    )
    assert reply.status_code == 200, reply.text
    return reply


def named(status, name):
    return next(model for model in status["models"] if model["name"] == name)


def test_the_route_and_the_command_describe_the_real_engine(shared, served, engine):
    http = shared.clients().http
    assert httpx.get(f"{shared.url}/status", trust_env=False).status_code == 401
    assert "<title>Drover</title>" in http.get("/ui").text

    def counted():
        status = http.get("/status").json()
        totals = named(status, "smollm2")["totals"].values()
        return sum(each["generated_tokens"] for each in totals) >= 5 and status

    # As from a user's shell, which has none of the cluster's settings and no API key.
    plain = {name: value for name, value in os.environ.items() if name not in QUIET}
    command = [BIN / "drover", "status", "--json", "--address", shared.address]
    done = subprocess.run(command, env=plain, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    for status in (until(counted), json.loads(done.stdout)):
        chat = named(status, "smollm2")
        assert (chat["state"], chat["task"], chat["context"]) == ("ready", "generate", 2048)
        assert named(status, "minilm")["task"] == "embed"
        (replica,) = chat["replicas"]
        (process,) = replica["processes"]
        assert replica["id"] == served.headers["x-drover-replica"]
        assert replica["node_id"] in [node["id"] for node in status["nodes"] if node["gpus"] == 4]
        assert (process["build"], process["threads"]) == (engine.build, 1)
        assert "llama-server" in " ".join(psutil.Process(process["pid"]).cmdline())


def test_a_request_leaves_one_structured_line_without_its_text(shared, served):
    (line,) = until(lambda: shared.logged(served.headers["x-request-id"]))
    record = json.loads(line[line.index("{") :])
    expected = {"route": CHAT, "model": "smollm2", "key": "env-1", "status": 200}
    assert expected.items() <= record.items()
    assert record["prompt_tokens"] == served.json()["usage"]["prompt_tokens"]
    assert record["generated_tokens"] == 5
    assert shared.logged(PROMPT) == shared.logged(shared.key) == []


def test_every_query_finds_its_series_in_a_real_scrape(shared, served):
    ports = [node["MetricsExportPort"] for node in ray.nodes() if node["Alive"]]
    samples = []

    def lacking():
        scrapes = [http.get(f"http://127.0.0.1:{port}/metrics") for port in ports]
        text = "\n".join(scrape.raise_for_status().text for scrape in scrapes)
        samples[:] = [s for s in monitoring.samples_in(text) if s.labels["model"] == "smollm2"]
        return monitoring.all_faults(samples)

    token = get_auth_headers_if_auth_enabled({})
    with httpx.Client(headers=token, timeout=30, trust_env=False) as http:
        # Ray's processes report every ten seconds.
        until(lambda: not lacking(), what=lacking)
    assert total(samples, "ray_drover_requests_total", status="200") >= 1
    assert total(samples, "ray_drover_tokens_total", key="env-1", kind="generated") >= 1
    assert total(samples, "ray_drover_engine_starts_total") >= 1
    assert total(samples, "ray_drover_slots") >= 4


def test_the_main_port_has_every_nodes_metrics(shared, served):
    def lacking():
        samples = monitoring.samples_in(http.get("/metrics").text)
        return monitoring.all_faults([s for s in samples if s.labels["model"] == "smollm2"])

    http = shared.clients().http
    until(lambda: not lacking(), what=lacking)


def test_the_status_ages_while_the_controller_hangs(shared):
    def age_s():
        return shared.clients().http.get("/status").json()["age_s"]

    found = ray._private.state.actors(shared.details()["controller_info"]["actor_id"])
    controller = psutil.Process(found["Pid"])
    controller.suspend()
    try:
        until(lambda: age_s() > 5)
    finally:
        controller.resume()
    until(lambda: age_s() < 3)
