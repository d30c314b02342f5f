"""What a new user does. `test_launcher.py` runs this inside a network namespace of its own."""

import contextlib
import os
import random
import signal
import statistics
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from serve_app.cluster.scaling.spare_worker import ENV_VARIABLE
from tests.support.api_clients import CHAT, TEXT, Clients, Streamed, events_in, user
from tests.support.cluster import BIN, ROOT, alive
from tests.support.overload import overload, replicas
from tests.support.waiting import until

URL = "http://127.0.0.1:8000"
WORDS = ["river", "stone", "cloud", "apple", "house", "green", "light", "water", "music", "table"]


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    log = tmp_path_factory.mktemp("launcher") / "log"
    env = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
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


@pytest.fixture(scope="module")
def clients(launcher):
    return Clients(URL, model="smollm2")


def test_the_first_request_is_as_quick_as_a_later_uncached_one(clients):
    def timed(seed):
        prompt = f"{seed} " + " ".join(random.Random(seed).choices(WORDS, k=60))
        began = time.perf_counter()
        reply = clients.post(TEXT, prompt=prompt, max_tokens=24, ignore_eos=True).json()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] <= 2
        # In its own decode steps, since a shared machine's speed can halve between two requests.
        return (time.perf_counter() - began) / reply["timings"]["predicted_per_token_ms"]

    first, *later = map(timed, range(8))
    print(f"first request: {first / statistics.median(later):.2f}x a later one")
    assert first < 1.5 * statistics.median(later)


def test_the_printed_curl_line_works(launcher):
    (line,) = [line for line in launcher.log.read_text().splitlines() if "curl" in line]
    done = subprocess.run(f"{line} -sS --fail", shell=True, capture_output=True, text=True)
    assert '"role":"assistant"' in done.stdout, done.stderr


def test_the_openai_sdk(clients):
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


def test_replicas_have_the_real_home_and_ray_wants_its_token(launcher, clients):
    family = psutil.Process(launcher.pid).children(recursive=True)
    engines = [p for p in family if p.name() == "llama-server"]
    assert {p.environ()["HOME"] for p in engines} == {os.environ["HOME"]}
    assert not Path("~/ray_bootstrap_config.yaml").expanduser().exists()
    assert "Ray is running at 127.0.0.1:" in launcher.log.read_text()
    jobs = "http://127.0.0.1:8265/api/jobs/"
    token = Path("~/.ray/auth_token").expanduser().read_text().strip()
    assert clients.http.get(jobs).status_code == 401
    assert clients.http.get(jobs, headers={"authorization": f"Bearer {token}"}).status_code == 200


def test_it_scales_up_into_its_spare_worker_and_back_when_idle(launcher, clients):
    def family():
        return psutil.Process(launcher.pid).children(recursive=True)

    def spares():
        with contextlib.suppress(psutil.NoSuchProcess):
            idle = [p for p in family() if p.name() == "ray::IDLE" and ENV_VARIABLE in p.environ()]
            return [p for p in idle if p.cpu_percent(0.3) < 10]

    (spare,) = until(spares, 30)
    overload(clients)
    assert spare in [p.parent() for p in family() if p.name() == "llama-server"]
    until(lambda: replicas(clients) == 1, 25)


def test_ctrl_c_lets_a_stream_finish_and_leaves_no_process(launcher, clients):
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
