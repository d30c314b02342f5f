"""What a new user does. `test_launcher.py` runs this inside a network namespace of its own."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.api_clients import CHAT, OFFERS_HTTP2, Clients, Streamed, events_in, turn, user
from tests.support.cluster import BIN, ROOT, alive
from tests.support.overload import overloaded, replicas, spare_workers
from tests.support.waiting import until

URL = "http://127.0.0.1:8000"
# As on a company's network. Any packet for this proxy would be recorded.
PROXIED = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), "http://127.0.0.2:3128")


@pytest.fixture
def launcher(tmp_path_factory):
    log = tmp_path_factory.mktemp("launcher") / "log"
    env = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "grpc_"))} | PROXIED
    with log.open("w") as out:
        process = subprocess.Popen(
            [BIN / "drover", "serve", "configs/default.yaml"],
            cwd=ROOT, env=env, stdout=out, stderr=out, start_new_session=True,
        )  # fmt: skip
    process.log = log
    try:
        until(lambda: "curl" in log.read_text() or process.poll() is not None, 150)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        process.kill()


@pytest.mark.timeout(380)
def test_a_first_session(launcher):
    clients = Clients(URL, model="smollm2")
    the_printed_curl_line_works(launcher)
    the_openai_sdk_works(clients)
    a_websocket_and_an_offer_of_http2_pass_haproxy(clients)
    only_what_serving_needs_runs(launcher)
    replicas_have_the_real_home_and_ray_wants_its_token(launcher, clients)
    it_scales_up_into_its_spare_worker_and_back_when_idle(launcher, clients)
    ctrl_c_lets_a_stream_finish_and_leaves_no_process(launcher, clients)


def the_printed_curl_line_works(launcher):
    (line,) = [line for line in launcher.log.read_text().splitlines() if "curl" in line]
    env = os.environ | PROXIED
    done = subprocess.run(f"{line} -sSf", shell=True, env=env, capture_output=True, text=True)
    assert '"role":"assistant"' in done.stdout, done.stderr


def the_openai_sdk_works(clients):
    sdk = clients.openai
    assert "smollm2" in [model.id for model in sdk.models.list()]
    ask = {"model": "gpt-4o-mini", "max_tokens": 12, "temperature": 0}
    question = user("What is the capital of France?")
    raw = sdk.chat.completions.with_raw_response.create(messages=question, **ask)
    assert "Paris" in raw.parse().choices[0].message.content
    assert len(raw.headers.get_list("x-request-id")) == 1 and raw.headers["x-drover-replica"]
    chunks = sdk.chat.completions.create(messages=question, stream=True, **ask)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    prompt = "The capital of France is"
    assert "Paris" in sdk.completions.create(prompt=prompt, **ask).choices[0].text
    chunks = sdk.completions.create(prompt=prompt, stream=True, **ask)
    assert "Paris" in "".join(chunk.choices[0].text for chunk in chunks)


def a_websocket_and_an_offer_of_http2_pass_haproxy(clients):
    with clients.socket() as socket:
        assert turn(socket, model="smollm2", input="Hi", max_output_tokens=2)["output"]
    assert clients.post(CHAT, OFFERS_HTTP2, messages=user("Hi"), max_tokens=1).status_code == 200


def only_what_serving_needs_runs(launcher):
    family = psutil.Process(launcher.pid).children(recursive=True)
    commands = " ".join(word for process in family for word in process.cmdline())
    assert "dashboard.py" not in commands and "monitor.py" not in commands
    # All of Serve's workers come from the fork server, and not from the raylet.
    (parent,) = {p.parent() for p in family if p.name().startswith("ray::Serve")}
    assert parent.name() != "raylet"
    logs = re.search(r"with logs in (\S+)", launcher.log.read_text())[1]
    (listed,) = json.loads(Path(logs, "../prom_metrics_service_discovery.json").read_text())
    (exporter,) = listed["targets"]
    assert httpx.get(f"http://{exporter}/metrics", trust_env=False).status_code == 401


def replicas_have_the_real_home_and_ray_wants_its_token(launcher, clients):
    family = psutil.Process(launcher.pid).children(recursive=True)
    engines = [p for p in family if p.name() == "llama-server"]
    assert {p.environ()["HOME"] for p in engines} == {os.environ["HOME"]}
    assert not Path("~/ray_bootstrap_config.yaml").expanduser().exists()
    assert "Ray is running at 127.0.0.1:" in launcher.log.read_text()
    jobs = "http://127.0.0.1:8265/api/jobs/"
    token = Path("~/.ray/auth_token").expanduser().read_text().strip()
    assert clients.http.get(jobs).status_code == 401
    assert clients.http.get(jobs, headers={"authorization": f"Bearer {token}"}).status_code == 200


def it_scales_up_into_its_spare_worker_and_back_when_idle(launcher, clients):
    (spare,) = until(lambda: spare_workers(launcher.pid))
    with overloaded(clients):
        until(lambda: replicas(clients) == 2)
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert spare in [p.parent() for p in family if p.name() == "llama-server"]
    until(lambda: replicas(clients) == 1)


def ctrl_c_lets_a_stream_finish_and_leaves_no_process(launcher, clients):
    family = psutil.Process(launcher.pid).children(recursive=True)
    ask = {"max_tokens": 400, "ignore_eos": True, "stream_options": {"include_usage": True}}
    with clients.open(CHAT, messages=user("Tell a story."), **ask) as response:
        events = events_in(response.iter_lines())
        first = next(events)
        os.killpg(launcher.pid, signal.SIGINT)  # As a terminal does.
        stream = Streamed.of([first, *events])
    assert stream.usage["completion_tokens"] == 400
    assert launcher.wait(60) == 0
    assert [p for p in family if alive(p.pid)] == []
    assert "Traceback" not in launcher.log.read_text()
