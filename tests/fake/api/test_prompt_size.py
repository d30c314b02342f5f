"""A prompt that can't fit is refused, or cut, before an engine tokenises any of it."""

import pytest

from serve_app.api.schemas.fitting import Fitter
from tests.support.api_clients import CHAT, MESSAGES, RESPONSES, TEXT, error_of, user
from tests.support.local_api import model

CONTEXT = 4096
LONG = "word " * 100_000
UNCOUNTED = "word " * 2_000_000
REFUSED = [
    (CHAT, {"messages": user(LONG)}),
    (CHAT, {"messages": user(LONG[:1000]) * 500}),
    (CHAT, {"messages": user("語" * 400_000)}),
    (CHAT, {"messages": user("Hi"), "tools": [{"function": {"name": "f", "description": LONG}}]}),
    (CHAT, {"messages": user("Hi"), "chat_template_kwargs": {"documents": [LONG]}}),
    (TEXT, {"prompt": ["Hi", LONG]}),
    (TEXT, {"prompt": [1, LONG]}),
    ("/completion", {"prompt": LONG}),
    (RESPONSES, {"input": LONG}),
    (RESPONSES, {"input": LONG, "truncation": "auto"}),
    (RESPONSES + "/input_tokens", {"input": UNCOUNTED}),
    ("/tokenize", {"content": UNCOUNTED}),
    (MESSAGES, {"messages": user(LONG), "max_tokens": 1}),
    (MESSAGES + "/count_tokens", {"messages": user(UNCOUNTED)}),
    ("/api/chat", {"messages": user(LONG)}),
    ("/api/generate", {"prompt": LONG, "raw": True}),
    ("/v1/embeddings", {"model": "embed", "input": ["Hi", LONG]}),
    ("/api/embed", {"model": "embed", "input": LONG, "truncate": False}),
    ("/v1/rerank", {"model": "rerank", "query": LONG, "documents": ["Hi"]}),
    ("/v1/rerank", {"model": "rerank", "query": "Hi", "documents": [LONG]}),
]


@pytest.fixture
def api(serve):
    chat = model(facts={"tools": True, "infill": True, "vision": True})
    return serve(chat, model("embed", task="embed"), model("rerank", task="rerank"))


@pytest.mark.parametrize(("path", "body"), REFUSED, ids=[path for path, _ in REFUSED])
def test_a_prompt_that_cannot_fit_reaches_no_engine(api, path, body):
    response = api.post(path, **body)
    assert (response.status_code, api.backend.calls) == (400, [])
    assert "maximum context length is 4096 tokens" in response.text
    if not path.startswith((MESSAGES, "/api/")):
        assert error_of(response, 400)["code"] == "context_length_exceeded"


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2_000_000}}
THOUGHT = {"role": "assistant", "content": "Yes", "reasoning_content": LONG}


@pytest.mark.parametrize(
    "messages",
    [
        user(" " * 512 * CONTEXT),
        user("-" * 128 * CONTEXT),
        user("A" * 32 * CONTEXT),
        user([IMAGE]),
        user([{"type": "input_audio", "input_audio": {"data": "A" * 2_000_000}}]),
        [*user("Hi"), THOUGHT, *user("Sure?")],
    ],
    ids=["spaces", "dashes", "letters", "an image", "audio", "earlier reasoning"],
)
def test_a_large_prompt_that_may_fit_is_left_to_the_engine(api, messages):
    assert api.post(CHAT, messages=messages).status_code == 200
    assert len(api.backend.bodies()[0]["messages"]) == len(messages)


def test_tokens_are_counted_well_beyond_the_context(api):
    assert api.post("/tokenize", content=LONG).status_code == 200
    assert api.post(MESSAGES + "/count_tokens", messages=user(LONG)).status_code == 200


@pytest.mark.parametrize(
    ("path", "name", "more"),
    [("/api/chat", "messages", {}), (RESPONSES, "input", {"truncation": "auto"})],
)
def test_history_that_cannot_fit_is_dropped_unread(api, path, name, more):
    said = ["Be brief.", "One", LONG, "Two", "Fine", "Three"]
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
    response = api.post(path, **{name: messages}, **more)
    assert response.headers["x-drover-ignored"] == "oldest_messages"
    assert [body["messages"] for body in api.backend.bodies()] == [messages[:1] + messages[3:]]


@pytest.mark.parametrize("side", ["START", "END"])
def test_an_input_to_be_cut_is_shortened_first(api, side):
    text = f"first {UNCOUNTED} last"
    api.post("/v1/embeddings", model="embed", input=text, truncate=side)
    size = 128 * CONTEXT
    assert api.backend.bodies()[0]["input"] == [text[-size:] if side == "START" else text[:size]]


def test_an_infill_keeps_what_is_near_the_gap(api):
    text, size = f"first {UNCOUNTED} last", 128 * CONTEXT
    extra = [{"text": each, "filename": "a"} for each in ("far", text, "near")]
    response = api.post("/infill", input_prefix=text, input_suffix=text, input_extra=extra)
    (sent,) = api.backend.bodies()
    assert response.status_code == 200
    assert (sent["input_prefix"], sent["input_suffix"]) == (text[-size:], text[:size])
    assert [each["text"] for each in sent["input_extra"]] == [text[-size:], "near"]


SCHEMA = {"type": "object"}
TOOLS = {"messages": user("Hi"), "tools": [{"name": "f", "input_schema": SCHEMA}]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": user("Hi"), "response_format": {"type": "json_object"}}),
        ("/completion", {"prompt": "Hi", "json_schema": SCHEMA}),
        (RESPONSES, {"input": "Hi", "text": {"format": {"type": "json_object"}}}),
        (MESSAGES, TOOLS | {"max_tokens": 9}),
        (MESSAGES + "/count_tokens", TOOLS),
        ("/api/generate", {"prompt": "Hi", "format": SCHEMA}),
    ],
)
def test_others_are_served_while_a_schema_is_read(api, monkeypatch, path, body):
    fit, statuses = Fitter.fit, []

    def fit_after_another_request(*arguments, **options):
        statuses.append(api.http.get("/health", timeout=10).status_code)
        return fit(*arguments, **options)

    monkeypatch.setattr(Fitter, "fit", fit_after_another_request)
    assert (api.post(path, **body).status_code, statuses) == (200, [200])
