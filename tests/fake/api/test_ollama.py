import json
from dataclasses import replace

import ollama
import pytest

from tests.support.api_clients import user
from tests.support.fake_script import Cut
from tests.support.local_api import SCRIPT, TOKENS, model

HI = {"messages": user("go")}


def call(index, name, arguments):
    function = {"name": name, "arguments": arguments}
    return "tool_calls", [{"index": index, "id": f"c{index}", "function": function}]


def test_a_cut_stream_is_continued(api):
    for after in range(len(TOKENS) + 3):
        api.backend.script.plan = [Cut(after, events=True)]
        parts = list(api.ollama.chat("m", user("go"), stream=True))
        assert "".join(part.message.content for part in parts) == SCRIPT
        assert (parts[-1].eval_count, parts[-1].done_reason) == (len(TOKENS), "stop")


def test_a_stream_that_cannot_be_continued_ends_with_an_error_line(api):
    api.backend.script.unplanned = ("/tokenize",)
    api.backend.script.plan = [Cut(5, events=True), *[[("content", "other")]] * 2]
    response = api.post("/api/chat", **HI, format="json")
    *lines, last = map(json.loads, response.iter_lines())
    assert response.headers["content-type"] == "application/x-ndjson"
    assert (list(last), [line["done"] for line in lines]) == (["error"], [False] * 3)


@pytest.mark.parametrize("stream", [False, True])
def test_only_whole_calls_are_passed_on(api, stream):
    api.backend.script.tokens = [call(0, "f", '{"a": 1}'), call(1, "g", '{"a": ')]
    response = api.post("/api/chat", **HI, tools=[{"function": {"name": "f"}}], stream=stream)
    calls = [
        c
        for line in response.iter_lines()
        for c in json.loads(line)["message"].get("tool_calls", ())
    ]
    assert calls == [{"id": "c0", "function": {"index": 0, "name": "f", "arguments": {"a": 1}}}]


def test_results_are_paired_with_their_calls(api):
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fg"]
    results = [{"role": "tool", "content": "1", "tool_name": "g"}, {"role": "tool", "content": "2"}]
    api.post(
        "/api/chat", messages=[*user("go"), {"role": "assistant", "tool_calls": calls}, *results]
    )
    _, asked, *answers = api.backend.bodies()[0]["messages"]
    assert [a["tool_call_id"] for a in answers] == [c["id"] for c in asked["tool_calls"]][::-1]


def test_options_reach_the_engine_or_are_named(api):
    options = {"top_k": 3, "seed": 7, "num_predict": -2, "num_ctx": 8192, "num_gpu": 1}
    response = api.post("/api/chat", **HI, options=options, keep_alive=0, think=False)
    (body,) = api.backend.bodies()
    assert (body["top_k"], body["seed"], "max_tokens" in body) == (3, 7, False)
    assert body["chat_template_kwargs"] == {"enable_thinking": False}
    assert response.headers["x-drover-ignored"] == "keep_alive, options.num_ctx, options.num_gpu"
    assert "x-drover-ignored" not in api.post("/api/chat", **HI, options={"num_ctx": 2048}).headers


@pytest.mark.parametrize(
    "body",
    [{"context": [1, 9690]}, {"context": ["a"]}, {"template": "{{ .System }} {{ .Prompt }}"}],
)
def test_what_only_ollama_could_read_is_refused(api, body):
    response = api.post("/api/generate", prompt="go", **body)
    assert (response.status_code, api.backend.calls) == (400, [])
    assert response.json()["error"].startswith(f"'{next(iter(body))}' is not")


def test_looking_and_unloading_wake_nothing(serve):
    cold = replace(model(state="idle", source="ollama://q:8b", aliases=["q:8b"]), facts=None)
    api = serve(cold)
    assert [each.model for each in api.ollama.list().models] == ["q:8b"]
    assert api.ollama.ps().models == []
    assert "tools" in api.ollama.show("q:8b").capabilities
    assert api.ollama.chat("q:8b", keep_alive="0s").done_reason == "unload"
    assert (api.backend.woken, api.backend.calls) == ([], [])


def test_the_default_tag_may_be_left_out(serve):
    assert serve(model(aliases=["llama3.2:latest"])).ollama.show("llama3.2").capabilities


def test_keys_and_errors(serve, tmp_path):
    (file := tmp_path / "keys.yaml").write_text("keys: [{name: a, key: sk-a, models: [m]}]")
    api = serve(model(), model("other"), api_keys_file=str(file), key="sk-a")
    assert [each.model for each in api.ollama.list().models] == ["m:latest"]
    stranger = ollama.Client(api.url, trust_env=False)
    for ask, status in (
        (stranger.list, 401),
        (lambda: stranger.chat("m", user("go")), 401),
        (lambda: api.ollama.show("other"), 403),
        (lambda: api.ollama.chat("nope", user("go")), 404),
        (lambda: api.ollama.push("m"), 404),
    ):
        with pytest.raises(ollama.ResponseError) as caught:
            ask()
        assert (caught.value.status_code, type(caught.value.error)) == (status, str)
