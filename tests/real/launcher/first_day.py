"""A day of commands. `test_launcher.py` runs this inside a network namespace of its own."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest
import yaml

from tests.support.api_clients import CHAT, Clients, error_of, user
from tests.support.batches import outcome, submit
from tests.support.cluster import BIN, alive
from tests.support.hub import Hub
from tests.support.waiting import until

URL = "http://127.0.0.1:8000"
QUESTION = "What is the capital of France?"
# `drover run` sets no limit, and a sampled reply now and then repeats until the context is full.
GREEDY_AND_SHORT = {"LLAMA_ARG_TOP_K": "1", "LLAMA_ARG_N_PREDICT": "64"}


class Day:
    def __init__(self, folder, hub, cleanup):
        self.folder, self.hub, self._cleanup = folder, hub, cleanup
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        self.env |= hub.env(folder / "hub") | GREEDY_AND_SHORT
        self.api = Clients(URL, model="chat")

    def run(self, *words, status=0, program="drover"):
        done = subprocess.run(
            [BIN / program, *words],
            env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120,
        )  # fmt: skip
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done.stdout if status == 0 else done.stdout + done.stderr

    def spawn(self, *words):
        log = self.folder / f"{words[0]}.log"
        with log.open("w") as out:
            process = subprocess.Popen(
                [BIN / "drover", *words],
                env=self.env, stdin=subprocess.DEVNULL, stdout=out, stderr=out,
            )  # fmt: skip
        self._cleanup.callback(process.kill)
        process.printed = log.read_text
        return process

    def models(self):
        return {model["name"]: model for model in self.api.http.get("/status").json()["models"]}

    def engine(self, name):
        def running():
            return [p["pid"] for r in self.models()[name]["replicas"] for p in r["processes"]]

        return psutil.Process(until(running)[0])

    def ask(self, model="chat"):
        return self.api.whole(CHAT, model=model, messages=user(QUESTION), max_tokens=4)


@pytest.fixture
def day(tmp_path, chat_gguf, embed_gguf):
    with Hub() as hub, ExitStack() as cleanup:
        hub.publish("team/Chat-GGUF", {"chat-Q8_0.gguf": chat_gguf})
        hub.publish("team/Embed-GGUF", {"embed-F16.gguf": embed_gguf})
        day = Day(tmp_path, hub, cleanup)
        cleanup.callback(day.run, "stop", "--now", status=None)
        yield day


@pytest.mark.timeout(480)
def test_a_first_day(day, chat_gguf):
    run_fetches_starts_and_answers(day)
    a_first_key_locks_clients_out_but_no_command(day)
    a_chat_ui_pulls_a_model_and_no_other_is_disturbed(day)
    kept = responses_and_batches_are_stored(day)
    the_log_has_each_request_and_none_of_its_text(day)
    two_chat_models_take_turns(day, chat_gguf)
    config = stop_leaves_nothing_but_what_is_remembered(day)

    server = day.spawn("serve", config)
    until(lambda: "curl" in server.printed(), 150, server.printed)
    assert day.api.openai.responses.retrieve(kept.id) == kept
    a_bad_config_changes_nothing_and_a_good_one_only_its_own(day, server, config)
    day.run("stop")
    assert server.wait(10) == 0 and "Traceback" not in server.printed()


def run_fetches_starts_and_answers(day):
    run = day.spawn("run", "team/Chat-GGUF", QUESTION)
    until(lambda: "starting" in day.run("status", status=None), what=run.printed)
    assert run.wait(150) == 0, run.printed()
    assert "chat-Q8_0.gguf" in run.printed() and "Paris" in run.printed().partition("server.log")[2]
    assert day.hub.downloads["team/Chat-GGUF/chat-Q8_0.gguf"] == 1
    assert day.run("list").splitlines()[1].split()[:3] == ["chat", "ready", "generate"]


def a_first_key_locks_clients_out_but_no_command(day):
    engine, key = day.engine("chat"), day.run("keys", "create", "ann", "--admin").split()[-1]
    until(lambda: day.api.http.get("/v1/models").status_code == 401)
    day.api = day.api.as_key(key)
    assert day.ask().usage.completion_tokens == 4
    assert "Paris" in day.run("run", "chat", QUESTION)
    assert day.engine("chat") == engine


def a_chat_ui_pulls_a_model_and_no_other_is_disturbed(day):
    engine, name = day.engine("chat"), "hf.co/team/Embed-GGUF"
    *steps, last = day.api.ollama.pull(name, stream=True)
    assert last.status == "success"
    assert any(step.total and step.completed == step.total for step in steps)
    assert len(day.api.ollama.embed(name, "Hello").embeddings[0]) == 384
    assert day.engine("chat") == engine
    day.api.ollama.delete(name)
    assert "embed" not in day.run("list") and day.engine("chat") == engine


def responses_and_batches_are_stored(day):
    sdk, short = day.api.openai, {"model": "chat", "max_output_tokens": 16, "temperature": 0}
    first = sdk.responses.create(input=QUESTION, store=True, **short)
    queued = sdk.responses.create(
        input="Why?", previous_response_id=first.id, background=True, **short
    )
    until(lambda: sdk.responses.retrieve(queued.id).status not in ("queued", "in_progress"))
    assert sdk.responses.retrieve(queued.id).usage.input_tokens > first.usage.total_tokens
    compacted = sdk.responses.compact(model="chat", previous_response_id=first.id)
    assert sdk.responses.create(input=[*compacted.output, *user("Go on.")], **short).output_text
    body = {
        "model": "chat",
        "prompt": "The capital of France is",
        "max_tokens": 4,
        "temperature": 0,
    }
    _, output, errors = outcome(sdk, submit(sdk, [body] * 12))
    texts = [line["response"]["body"]["choices"][0]["text"] for line in output]
    assert (sum("Paris" in text for text in texts), errors) == (12, [])
    return first


def the_log_has_each_request_and_none_of_its_text(day):
    following = day.spawn("logs", "team/Chat-GGUF", "--follow")
    until(lambda: "chat engine:" in following.printed(), what=following.printed)
    reply = day.api.post(CHAT, messages=user(QUESTION), max_tokens=3)
    request_id, prompt = reply.headers["x-request-id"], reply.json()["usage"]["prompt_tokens"]
    (line,) = until(lambda: [n for n in following.printed().splitlines() if request_id in n])
    assert f"chat requests: key=ann status=200 prompt_tokens={prompt} cached_tokens=" in line
    following.terminate()
    assert "France" not in day.run("logs") and "raylet" not in day.run("logs")
    assert error_of(day.api.as_key(None).http.get("/metrics"), 401)
    until(lambda: "ray_drover_tokens_total{" in day.api.http.get("/metrics").text)


def two_chat_models_take_turns(day, chat_gguf):
    assert day.run("add", chat_gguf, "--name", "second") == "second\n"
    assert "nobody/Nothing" in day.run("add", "nobody/Nothing", status=1)
    day.ask("second")
    until(lambda: day.models()["chat"]["running_replicas"] == 0)


def stop_leaves_nothing_but_what_is_remembered(day):
    parents = day.engine("second").parents()
    launcher = next(each for each in parents if "--added" in each.cmdline())
    family = [launcher, *launcher.children(recursive=True)]
    (config := day.folder / "saved.yaml").write_text(day.run("list", "--yaml"))
    usage = json.loads(day.run("usage", "--json"))
    assert {row["key"] for row in usage["usage"]} == {"", "ann", "(local)"}
    day.run("stop")
    assert [each for each in family if alive(each.pid)] == []
    assert [line.split()[0] for line in day.run("list").splitlines()] == ["NAME", "chat", "second"]
    assert json.loads(day.run("usage", "--json")) == usage
    return config


def a_bad_config_changes_nothing_and_a_good_one_only_its_own(day, server, config):
    def reload(text, expected):
        config.write_text(text)
        server.send_signal(signal.SIGHUP)
        until(lambda: expected in server.printed(), what=server.printed)

    day.ask()
    good, engine = config.read_text(), day.engine("chat")
    reload(good.replace("context: auto", "contxt: auto"), "is not reloaded")
    assert day.models().keys() == {"chat", "second"}

    data = yaml.safe_load(good)
    data["applications"] = [app for app in data["applications"] if app["name"] != "second"]
    reload(yaml.safe_dump(data), "Reloaded. Removed second.")
    assert day.engine("chat") == engine

    # Only the engine finds this fault, so the change has begun and must be undone.
    (template := day.folder / "broken.jinja").write_text("{% if")
    args = {"source": "team/Chat-GGUF", "context": 512, "chat_template": str(template)}
    broken = data["applications"][-1] | {"name": "broken", "args": args}
    config.write_text(yaml.safe_dump(data | {"applications": [*data["applications"], broken]}))
    assert "keeps the config that it had" in day.run("apply", config, status=1)
    until(lambda: day.models().keys() == {"chat"})

    day.ask()  # It may have given way to the model that failed.
    engine = day.engine("chat")
    config.write_text(good)
    assert day.run("apply", config) == "Deployed second.\n"
    assert day.run("rm", "second") == "Removed second.\n"
    day.run("deploy", config, program="serve")
    until(lambda: day.models().keys() == {"chat", "second"})
    assert day.engine("chat") == engine
