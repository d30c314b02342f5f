"""An update that changes the weights or the template while a reply is being made."""

import json

import anthropic
import ollama
import openai
import pytest

from serve_app.api.generation import encoding
from serve_app.errors import Paused
from tests.support.api_clients import CHAT, TEXT, error_of, user
from tests.support.fake_script import Cut, Raw
from tests.support.local_api import SCRIPT, TOKENS, model

ASK = {"messages": user("go")}
STRAY = b'data: {"error": {"message": "Failed to parse input at pos 0: \\ufffd"}}\n\n'
OLD = [("content", "old"), ("content", " text"), ("content", "!")]


def arm(api, steps, revisions):
    api.backend.calls.clear()
    api.backend.script.plan, api.backend.revisions = steps, revisions


def wanted(api):
    return [call.revision for call in api.backend.calls]


@pytest.fixture(params=["loss", "stray byte", "pause"])
def interruption(request, api, monkeypatch):
    """A first call that ends after two tokens of other text."""
    begun = api.backend.script.recite(CHAT, tokens=OLD)[:4]
    if request.param == "pause":
        monkeypatch.setattr(
            "serve_app.api.generation.failover.from_engine", lambda *_: Paused("paused")
        )
    return Raw(200, begun if request.param == "loss" else [*begun, STRAY])


def test_a_stream_is_continued_only_on_its_own_revision(api, interruption):
    arm(api, [interruption], ["a", "a"])
    assert api.stream(CHAT, **ASK).finish() == "stop"
    assert wanted(api) == ["", "a"]

    arm(api, [interruption], ["a", "b"])
    *chunks, last = api.events(CHAT, **ASK)
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    assert (text.rstrip("\ufffd"), last["error"]["code"]) == ("old text", "model_changed")
    assert wanted(api) == ["", "a"]


def test_a_whole_reply_starts_again_on_the_new_revision(api, interruption):
    arm(api, [interruption], ["a", "b"])
    reply = api.whole(CHAT, **ASK)
    assert reply.choices[0].message.content == SCRIPT
    assert reply.usage.completion_tokens == len(TOKENS)


def test_a_stream_with_no_text_yet_starts_again_on_the_new_revision(api):
    arm(api, [Cut(2, events=True), Cut(4, events=True)], ["a", "b"])
    assert api.stream(CHAT, **ASK).text() == SCRIPT
    assert wanted(api) == ["", "", "b"]


def test_each_client_sees_the_error(api):
    asked = {"model": "m", "stream": True}
    for error, stream in (
        (openai.APIError, lambda: api.openai.completions.create(prompt="go", **asked)),
        (openai.APIError, lambda: api.openai.responses.create(input="go", **asked)),
        (anthropic.APIError, lambda: api.anthropic.messages.create(max_tokens=99, **ASK, **asked)),
        (ollama.ResponseError, lambda: api.ollama.chat(**ASK, **asked)),
    ):
        arm(api, [Cut(4, events=True)], ["a", "b"])
        with pytest.raises(error, match="An update changed"):
            list(stream())
    arm(api, [Cut(4, events=True)], ["a", "b"])
    assert api.events("/completion", prompt="go")[-1]["error"]["code"] == "model_changed"


def test_withheld_text_is_not_taken_from_another_revision(api):
    held, other = ([("content", text) for text in ("a", "b", last)] for last in ("", "x"))
    for second, text in (("a", "abx"), ("b", "ab")):
        arm(api, [held, other], ["a", second])
        assert api.whole(TEXT, prompt="go", max_tokens=3, stop="c!").choices[0].text == text
        assert wanted(api) == ["", "a"]


def piece(value):
    item = {"index": 0, "embedding": [value], "relevance_score": value}
    return Raw(
        200, [json.dumps({"data": [item], "results": [item], "usage": {"prompt_tokens": 1}})]
    )


@pytest.fixture
def one_text_a_piece(monkeypatch):
    monkeypatch.setattr(encoding, "MOST_TEXTS", 1)


@pytest.mark.usefixtures("one_text_a_piece")
@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_pieces_start_again_after_an_update(serve, monkeypatch, task):
    monkeypatch.setattr(encoding, "_PIECES_PER_REPLICA", 1)
    api, texts = serve(model(task=task, slots=1)), ["x", "y", "z"]
    arm(api, [piece(1.0)] * 2 + [piece(2.0)] * 3, ["a", "a", "b"])
    if task == "embed":
        reply = api.post("/v1/embeddings", input=texts).json()
        assert [item["embedding"] for item in reply["data"]] == [[2.0]] * 3
    else:
        reply = api.post("/v1/rerank", query="q", documents=texts).json()
        assert len({item["relevance_score"] for item in reply["results"]}) == 1
    assert reply["usage"]["total_tokens"] == 3
    assert wanted(api) == ["", "a", "a", "", "b", "b"]


@pytest.mark.usefixtures("one_text_a_piece")
def test_pieces_that_set_out_together_end_on_one_revision(serve):
    api = serve(model(task="embed", slots=1))
    arm(api, [piece(1.0)] * 3, ["a", "b", "a"])
    assert api.post("/v1/embeddings", input=["x", "y"]).status_code == 200
    assert wanted(api) == ["", "", "a"]


@pytest.mark.usefixtures("one_text_a_piece")
def test_updates_without_end_are_an_error(serve, monkeypatch):
    monkeypatch.setattr(encoding, "_PIECES_PER_REPLICA", 1)
    api = serve(model(task="embed", slots=1))
    arm(api, [piece(1.0)] * 9, list("abcdefghij"))
    assert error_of(api.post("/v1/embeddings", input=["x", "y"]), 503)["code"] == "model_changed"
    assert len(api.backend.calls) == 8
