"""What reaches the engine, and what is refused before it."""

import copy
import json
import logging
import socket
from dataclasses import asdict

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from serve_app.api.app import PROTOCOLS
from serve_app.api.protocol import Route
from serve_app.errors import BadRequest
from tests.support.api_clients import CHAT, TEXT, error_of, user
from tests.support.api_samples import SAMPLES, places
from tests.support.fake_script import STREAM, Raw
from tests.support.local_api import PROMPT_TOKENS, TOKENS, model
from tests.support.waiting import soon

HI = {"messages": user("go")}


def image(url):
    return user(
        [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]
    )


@pytest.mark.parametrize("body", [b"{bad", b"", b"[]", b"null", b'{"a":"\xff"}', b'{"a":NaN}'])
def test_a_body_that_is_no_json_object_is_a_400(api, body):
    error = api.http.post(CHAT, content=body).json()["error"]
    assert (error["type"], error["code"]) == ("invalid_request_error", "invalid_json")
    for protocol in PROTOCOLS:
        shaped = protocol.render_error(BadRequest(error["message"], code="invalid_json"))
        for route in (route for route in protocol.routes if isinstance(route, Route)):
            response = api.http.post(route.path, content=body)
            assert (response.status_code, response.json()) == (400, shaped)


def test_models_are_found_by_name_alias_or_default(serve):
    models = model("a", aliases=["org/x"]), model("b"), model("e", task="embed")
    api = serve(*models, model=None)
    response = api.post(CHAT, model="org/x", **HI)
    assert (response.json()["model"], api.record(response).model) == ("org/x", "a")
    assert "secret" not in response.text
    unknown = api.post(CHAT, model="nope", **HI)
    assert error_of(unknown, 404)["code"] == "model_not_found"
    assert "a, b, e" in unknown.text
    assert api.record(unknown).model == ""
    assert error_of(api.post(CHAT, **HI), 400)["param"] == "model"
    assert "/v1/embeddings" in error_of(api.post(CHAT, model="e", **HI), 400)["message"]
    assert error_of(api.post("/v1/rerank", model="a"), 400)["code"] == "wrong_task"
    assert serve(*models[1:], model=None).post(CHAT, **HI).json()["model"] == "b"
    api = serve(*models, model=None, default_model="b")
    assert api.post(CHAT, **HI).json()["model"] == "b"
    assert api.post(CHAT, model="nope", **HI).status_code == 404
    api = serve(*models, default_model="b", any_model_name=True)
    response = api.post(CHAT, model="nope", **HI)
    assert (response.json()["model"], api.record(response).model) == ("nope", "b")


def test_a_name_that_every_chunk_would_repeat_is_bounded(serve):
    api = serve(any_model_name=True)
    assert api.post(CHAT, model="x" * 256, **HI).json()["model"] == "x" * 256
    assert error_of(api.post(CHAT, model="x" * 257, stream=True, **HI), 400)["param"] == "model"


def test_each_request_is_recorded_once_without_its_text(api, caplog):
    caplog.set_level(logging.DEBUG, "serve_app")
    api.backend.queued_s = 1000
    response = api.post(CHAT, {"x-request-id": "mine-1"}, messages=user("private"), stream=True)
    assert (response.headers["x-request-id"], response.headers["x-drover-replica"]) == (
        "mine-1",
        "r0",
    )
    record = api.record(response)
    assert (record.route, record.status, api.backend.calls[0].request_id) == (CHAT, 200, "mine-1")
    assert (record.prompt_tokens, record.generated_tokens) == (PROMPT_TOKENS, len(TOKENS))
    assert 1000 <= record.queued_s <= 1000 + record.duration_s
    assert 0 < record.first_token_s <= record.duration_s
    assert "private" not in f"{asdict(record)}{caplog.text}"
    for odd in ("a b", "x" * 200, '"<'):
        refused = api.post(CHAT, {"x-request-id": odd})
        assert refused.headers["x-request-id"].startswith("req_")
        assert (api.record(refused).status, api.record(refused).code) == (400, "invalid_request")


@pytest.mark.parametrize("path", ["/v1/models", "/ready"])
def test_a_bug_outside_generation_is_a_500_with_a_message(api, caplog, monkeypatch, path):
    monkeypatch.setattr(api.backend, "models", lambda: {}["oops"])
    message = error_of(api.http.get(path), 500)["message"]
    assert path in message and "oops" not in message
    assert "oops" in caplog.text


def test_a_bug_is_a_500_that_gives_everything_back(api, caplog):
    api.backend.errors = [KeyError("oops")]
    response = api.post(CHAT, **HI)
    assert "oops" not in error_of(response, 500)["message"]
    assert "oops" in caplog.text
    api.wait_until_idle()


@pytest.mark.parametrize("path", [CHAT, TEXT, "/completion", "/infill", "/v1/responses"])
def test_engine_fields_cannot_lift_the_operators_limits(serve, path):
    api = serve(model(default_max_tokens=5, slots=2, facts={"infill": True}))
    ask = HI | {"prompt": "go", "input": "go", "input_prefix": "", "input_suffix": ""}
    if path == "/v1/responses":
        del ask["prompt"]
    sly = {"id_slot": 1, "n_predict": -1, "n_keep": -1, "verbose": True, "speculative.n_max": 99}
    assert api.post(path, **ask, **sly, repeat_last_n=2**31 - 1).status_code == 200
    (body,) = api.backend.bodies()
    assert sly.keys().isdisjoint(body)
    assert (body["max_tokens"], body["repeat_last_n"]) == (5, 4096)
    assert api.post(path, **ask, max_tokens=2**40).status_code == 200
    assert api.backend.bodies()[1]["max_tokens"] == 4096
    assert error_of(api.post(path, **ask, lora=[{"id": 0, "scale": 9}]), 400)["param"] == "lora"
    api.post(path, **ask, n_cmpl=3)
    assert all(call.slots == 1 and b"n_cmpl" not in call.body for call in api.backend.calls)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temprature": 0}, "temprature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"50256": -100}}, "logit_bias"),
        (CHAT, {"functions": [{"name": "f"}], "tools": [{"function": {"name": "g"}}]}, "functions"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"guided_json": {"type": "object"}}, "guided_json"),
        (CHAT, {"n_probs": 2}, "n_probs"),
        (CHAT, {"include_stop_str_in_output": True}, "include_stop_str_in_output"),
        (CHAT, {"grammar": "x := 1"}, "grammar"),
        (CHAT, {"add_generation_prompt": False}, "add_generation_prompt"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [{"type": "other"}]}, "tools[0].type"),
        (CHAT, {"moderation": {"policy": {"input": {"mode": "block"}}}}, "moderation"),
        (CHAT, {"messages": [*user("a"), {"role": "robot", "content": "b"}]}, "messages[1].role"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": [1, 1000]}, "prompt"),
        (TEXT, {"prompt": {"prompt_string": "a"}}, "prompt"),
        (TEXT, {"prompt": "a", "best_of": 3}, "best_of"),
        ("/completion", {"prompt": "a", "logprobs": 2}, "logprobs"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/responses", {"input": "a", "n": 2}, "n"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "input[0].type"),
        (
            "/v1/responses",
            {"input": "a", "tool_choice": {"type": "web_search"}},
            "tool_choice.type",
        ),
        ("/v1/responses", {"input": [{"type": "compaction"}]}, "input[0].type"),
        ("/v1/responses", {"input": [{"id": "msg_1"}]}, "input[0].type"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, path, body, param):
    assert error_of(api.post(path, **HI | body), 400)["param"] == param
    assert not api.backend.calls


@pytest.mark.parametrize(
    ("path", "ask"),
    [
        ("/v1/responses", {"input": "go", "max_output_tokens": 9}),
        ("/v1/messages", HI | {"max_tokens": 9, "speed": "standard"}),
    ],
)
def test_translated_routes_honour_and_refuse_what_chat_does(api, path, ask):
    shared = {"max_completion_tokens": 3, "seed": 7, "min_p": 0.5, "stop": ["x"], "n": 1}
    shared |= {"grammar": 'root ::= "a"', "reasoning_effort": "low"}
    shared |= {"chat_template_kwargs": {"mood": "calm"}}
    assert api.post(CHAT, **HI, **shared).status_code == 200
    assert api.post(path, **ask, **shared).status_code == 200
    direct, translated = api.backend.bodies()
    assert (translated, translated["max_tokens"]) == (direct, 3)
    for name, value in {"n": 2, "guided_regex": "a", "lora": [{"id": 0}]}.items():
        refused = api.post(path, **ask, **{name: value})
        assert refused.status_code == 400
        assert refused.json()["error"]["message"].startswith(f"'{name}' is not supported")


@pytest.mark.parametrize(
    ("grouped", "plain"),
    [
        ({"effort": "low"}, {"reasoning_effort": "low"}),
        ({"enabled": False}, {"reasoning_effort": "none"}),
        ({"max_tokens": 9, "exclude": False}, {"thinking_budget_tokens": 9}),
    ],
)
def test_a_reasoning_object_is_the_same_as_the_plain_fields(api, grouped, plain):
    for body in ({"reasoning": grouped}, plain, {}):
        assert api.post(CHAT, **HI, **body).status_code == 200
    first, second, without = api.backend.bodies()
    assert first == second != without


def test_prose_never_passes_for_a_required_call(api):
    response = api.post(CHAT, **HI, tools=[{"function": {"name": "f"}}], tool_choice="required")
    assert error_of(response, 400)["param"] == "tool_choice"


def test_harmless_extras_and_nulls_change_nothing(api):
    api.post(CHAT, **HI)
    api.post(CHAT, **HI, user="u", store=False, metadata={}, keep_alive=5, chat_id="c", tools=[])
    api.post(CHAT, **dict.fromkeys(SAMPLES[CHAT]) | HI | {"model": "m"})
    assert api.backend.bodies() == [HI | STREAM] * 3


def test_calls_say_what_routers_need(api):
    system = [{"role": "system", "content": "Be brief."}]
    later = [{"role": "assistant", "content": "x"}, *user("more")]
    for body in (
        {"messages": system + user("a")},
        {"messages": system + user("a") + later},
        {"messages": system + user("b")},
        {"messages": system + user("a"), "tools": [{"function": {"name": "f"}}]},
        {"messages": user("c"), "prompt_cache_key": "k"},
        {"messages": user("d"), "prompt_cache_key": "k", "n": 2},
    ):
        api.post(CHAT, **body)
    first, second, other, tools, keyed, keyed_too, *_ = api.backend.calls
    assert (len(second.prefixes), second.prefixes[:2]) == (4, first.prefixes)
    assert first.affinity == second.affinity != other.affinity
    assert other.prefixes[0] == first.prefixes[0] != tools.prefixes[0]
    assert keyed.affinity == keyed_too.affinity
    assert (keyed.slots, keyed_too.slots) == (1, 2)


def test_a_20_mb_image_passes_on_every_chat_route(api):
    data = "QUJD" * (20 * 2**20 // 3)
    url = f"data:image/png;base64,{data}"
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    for path, body in {
        CHAT: {"messages": image(url)},
        "/v1/responses": {"input": user([{"type": "input_image", "image_url": url}])},
        "/v1/messages": {"messages": user([block]), "max_tokens": 1},
    }.items():
        assert api.post(path, **body).status_code == 200
        sent = json.loads(api.backend.calls.pop().body)
        assert sent["messages"][0]["content"][-1]["image_url"] == {"url": url}


def test_images_by_address_need_the_operators_consent(serve, api):
    remote = "https://images.example/a.png"
    for url in (remote, "file:///a.png", "/a.png", "QUJD", " data:image/png;base64,QQ=="):
        assert error_of(api.post(CHAT, messages=image(url)), 400)["code"] == "invalid_image_url"
    audio = user([{"type": "input_audio", "input_audio": {"data": remote}}])
    assert error_of(api.post(CHAT, messages=audio), 400)
    assert not api.backend.calls
    api = serve(model(facts={"vision": True}), allow_image_urls=True)
    assert api.post(CHAT, messages=image(remote)).status_code == 200
    assert api.post(CHAT, messages=image("file:///a.png")).status_code == 400


def test_the_stated_limits(serve):
    limits = {"max_body": "64KiB", "max_depth": 8, "max_inputs": 3, "max_values": 1000}
    api = serve(limits=limits)
    assert "65536" in error_of(api.post(CHAT, messages=user("x" * 70_000)), 413)["message"]
    assert error_of(api.http.post(CHAT, content=iter([b" " * 9000] * 9)), 413)
    assert error_of(api.http.post(CHAT, content=b"[" * 1500), 400)["code"] == "too_deep"
    assert "max_values" in error_of(api.post(TEXT, prompt=[1] * 1001), 413)["message"]
    assert error_of(api.post(CHAT, messages=user("x") * 4), 400)["code"] == "too_many_inputs"
    assert api.post(CHAT, messages=user('[{",\\' * 3000) * 3).status_code == 200
    api.wait_until_idle()


def sending(api, body, length):
    connection = socket.create_connection(("127.0.0.1", api.http.base_url.port), 60)
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_unfinished_bodies_are_bounded_in_bytes(serve):
    api = serve(limits={"max_body": 1000, "max_buffered": 1000, "client_timeout_s": 600})
    with sending(api, " " * 990, 1000):
        soon(lambda: api.service.buffered == 990)
        assert error_of(api.post(CHAT, **HI), 429)["code"] == "server_busy"


def test_unfinished_bodies_are_bounded_in_time_and_give_their_bytes_back(serve):
    api = serve(limits={"max_body": 1000, "max_buffered": 1000, "client_timeout_s": 0.1})
    with sending(api, " " * 990, 1000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"
    # Sent in one write, so that this body cannot be late too.
    with sending(api, body := json.dumps(HI), len(body)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("Failed to load image or audio file", 400),
        ("audio input is not supported - hint: provide the mmproj", 400),
        ("While executing at line 9\nError: Jinja Exception: No.", 400),
        ("input (900 tokens) is too large to process. increase the physical batch size", 400),
        ("Compute error.", 500),
    ],
)
def test_an_engines_500_is_a_400_when_the_request_is_at_fault(api, message, status):
    reply = json.dumps({"error": {"code": 500, "message": message}}).encode()
    api.backend.script.plan = [Raw(500, [reply])]
    assert error_of(api.post(CHAT, **HI), status)


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "text", "name", "role"]), inner, max_size=2)
    ),
    max_leaves=3,
)


@pytest.mark.parametrize("path", SAMPLES)
def test_no_damage_to_a_request_is_a_5xx(serve, path):
    task = next((task for task in ("embed", "rerank") if task in path), "generate")
    api = serve(model(task=task, facts={"tools": True, "infill": True, "vision": True}))
    reached = Raw(400, [b'{"error":{"code":400,"message":"reached the engine"}}'])

    def send(body):
        api.backend.script.plan = [reached]
        response = api.post(path, **body)
        nothing_to_embed = '"embeddings":[]' in response.text
        assert response.status_code in (400, 404) or nothing_to_embed, (body, response.text)
        return response.text

    assert "reached the engine" in send(SAMPLES[path])

    @settings(
        max_examples=80, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(st.integers(0, len(places(SAMPLES[path])) - 1), _JSON)
    def damage(where, value):
        body = copy.deepcopy(SAMPLES[path])
        holder, name = places(body)[where]
        holder[name] = value
        send(body)

    damage()
    api.wait_until_idle()


@pytest.mark.parametrize("setting", [{"draft": "a/b"}, {"engine_args": "--spec-type=ngram-simple"}])
def test_logprobs_are_refused_where_speculation_would_leave_them_out(serve, setting):
    api = serve(model(**setting))
    assert error_of(api.post(CHAT, logprobs=True, **HI), 400)["param"] == "logprobs"
    assert (
        error_of(api.post(TEXT, prompt="go", logprobs=1, stream=True), 400)["param"] == "logprobs"
    )
    assert api.post(CHAT, **HI).status_code == 200
