import json
import re
import socket

import pytest

from serve_app.engine.process.client import Client
from tests.support.api_clients import CHAT, TEXT, Streamed, events_in, user
from tests.support.engines import option
from tests.support.local_api import EngineBackend, run, serving
from tests.support.waiting import soon

COUNTED = "".join(f", {n}" for n in range(6, 40))
PREFILL = {"role": "assistant", "content": "1, 2, 3, 4, 5"}
ASK = {
    CHAT: {"messages": [*user("Count from 1 to 99."), PREFILL]},
    TEXT: {"prompt": "1, 2, 3, 4, 5"},
}


@pytest.mark.parametrize(("path", "model"), [(CHAT, "tools"), (TEXT, "chat")])
def test_a_stream_outlives_its_engine(api, path, model):
    ask = ASK[path] | {"model": model, "temperature": 0}
    prompt_tokens = api.whole(path, **ask, max_tokens=1).usage.prompt_tokens
    events = []
    with api.open(path, **ask, max_tokens=56, stream_options={"include_usage": True}) as response:
        for event in events_in(response.iter_lines()):
            events.append(event)
            if len(events) == 5:
                api.backend.kill(model)
    stream = Streamed.of(events)
    # Each character of the count is one token.
    assert (stream.text(), stream.finish()) == (COUNTED[:56], "length")
    assert (stream.usage["prompt_tokens"], stream.usage["completion_tokens"]) == (prompt_tokens, 56)
    record = api.record(response)
    assert record.failovers == 1
    assert record.replica != response.headers["x-drover-replica"]


def test_bytes_that_are_not_utf8_are_marked(api):
    _, stray, _ = api.post("/tokenize", content="龘").json()["tokens"]  # One token for each byte.
    steer, marks = {"logit_bias": {stray: 100}, "max_tokens": 3, "temperature": 0}, "\ufffd" * 3
    for path, ask in ((CHAT, {"messages": user("Hi")}), (TEXT, {"prompt": "Hi"})):
        whole, stream = api.whole(path, **ask, **steer), api.stream(path, **ask, **steer)
        (choice,) = whole.choices
        assert (choice.message.content if path == CHAT else choice.text) == stream.text() == marks
        assert whole.usage.completion_tokens == stream.usage["completion_tokens"] == 3
        assert choice.finish_reason == stream.finish() == "length"
    native = api.post("/completion", prompt="Hi", **steer).json()
    assert (native["content"], native["tokens_predicted"]) == (marks, 3)


def from_engine(api, path):
    return run(Client(option(api.backend.snapshot("chat").pid, "--host")).fetch(path))[1]


def decodes(api):
    return float(re.search(rb"(?m)^llamacpp:n_decode_total (\S+)", from_engine(api, "/metrics"))[1])


def busy_slots(api):
    return sum(slot["is_processing"] for slot in json.loads(from_engine(api, "/slots")))


def test_a_long_request_holds_up_no_other_and_stops_when_its_client_leaves(api):
    api.whole(TEXT, **ASK[TEXT], max_tokens=1)  # An earlier test may have killed the engine.
    before = decodes(api)
    with api.open(TEXT, **ASK[TEXT], max_tokens=480, ignore_eos=True) as background:
        assert api.whole(TEXT, **ASK[TEXT], max_tokens=1).choices
        assert api.open_requests() == 1
    soon(lambda: api.backend.snapshot("chat").busy == 0)
    assert decodes(api) - before < 480
    record = api.record(background)
    assert record.status == 499
    assert 0 < record.generated_tokens < 480


@pytest.fixture(scope="module")
def small_batches(each_engine, chat_gguf):
    backend = EngineBackend(each_engine)
    try:
        backend.add("chat", chat_gguf, context=4096, slots=2, engine_args="-b 32")
        with serving(backend, model="chat") as api:
            yield api
    finally:
        backend.close()


@pytest.mark.parametrize("prompt", ["1, 2,", " the" * 3000], ids=["writing", "reading"])
def test_a_whole_reply_stops_when_its_client_leaves_beside_a_stream(small_batches, prompt):
    api, long = small_batches, {"max_tokens": 1000, "ignore_eos": True}
    body = json.dumps({"prompt": prompt} | long)
    with api.open(TEXT, prompt="a", **long):
        with socket.create_connection(("127.0.0.1", api.http.base_url.port), 60) as client:
            head = f"POST {TEXT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
            client.sendall((head + body).encode())
            soon(lambda: busy_slots(api) == 2)
            before = decodes(api)
        soon(lambda: busy_slots(api) < 2)
        # To read the long prompt would take 94 steps, and to write the reply 1,000.
        assert decodes(api) - before < (70 if len(prompt) > 100 else 700)
    soon(lambda: busy_slots(api) == 0)


def test_progress_events_reach_only_a_client_that_asks(small_batches):
    ask = {"prompt": "-" * 8200, "max_tokens": 1}
    assert len(small_batches.stream(TEXT, **ask).choices()) == 2
    for wanted in (False, True):
        events = small_batches.events("/completion", **ask, return_progress=wanted)
        assert any("prompt_progress" in event for event in events) == wanted


@pytest.mark.parametrize("n_indent", [1, 4, 8])
def test_n_indent_cuts_a_whole_reply_as_the_engine_does(api, n_indent):
    prompt = "def add(a, b):\n    c = a + b\n    return c\n\ndef sub(a, b):\n    c = a"
    ask = {"prompt": prompt, "n_indent": n_indent, "n_predict": 24, "temperature": 0}
    engine = Client(option(api.backend.snapshot("chat").pid, "--host"))
    direct = json.loads(run(engine.fetch("/completion", ask))[1])
    assert direct["tokens_predicted"] < 24
    assert api.post("/completion", **ask, stop=["never"]).json()["content"] == direct["content"]
