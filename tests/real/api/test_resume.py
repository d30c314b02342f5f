"""A few of the streams that tests/soak/test_cut_streams.py cuts at random."""

import json

import pytest

from serve_app.api.generation import resume
from serve_app.errors import DroverError
from tests.support.cut_streams import ARGUMENTS, kinds, listen, serving_both_forms

KINDS = kinds(3)


@pytest.fixture(scope="module")
def killing(each_engine, chat_gguf):
    with serving_both_forms(each_engine, chat_gguf) as api:
        yield api


def cut(api, name, token, temperature=0):
    api.backend.cuts[request_id := f"{len(api.records)}-{token}"] = token
    heard, record = listen(api, KINDS[name], temperature, request_id)
    assert not KINDS[name].problem(heard)
    assert record.failovers == 1
    return heard, record


async def refuse(*_):
    raise DroverError("This test allows only the other way.")


@pytest.fixture
def no_replay(monkeypatch):
    monkeypatch.setattr(resume, "replay", refuse)


@pytest.mark.usefixtures("no_replay")
@pytest.mark.parametrize(
    ("name", "token"), [("Anthropic", 20), ("completions, schema", 9), ("grammar", 4)]
)
def test_sampled_text_goes_on_under_its_rules(killing, name, token):
    _, record = cut(killing, name, token, 0.8)
    # Each character of the grammar's is a token, and one more ends the reply.
    assert name != "grammar" or record.generated_tokens == 10


@pytest.mark.usefixtures("no_replay")
@pytest.mark.parametrize(("name", "token"), [("reasoning, then a call", 40), ("tagged call", 24)])
def test_a_call_that_the_model_chose_goes_on(killing, name, token):
    heard, _ = cut(killing, name, token)
    assert [json.loads(text) for text in heard.calls.values()] == [ARGUMENTS]
    assert heard.reasoning.strip() == ("I must look." if "reasoning" in name else "")


def test_a_sampled_stream_is_replayed_where_it_cannot_go_on(killing, monkeypatch):
    monkeypatch.setattr(resume, "go_on", refuse)
    _, record = cut(killing, "/completion, grammar", 6, 5)
    assert record.generated_tokens == 10
