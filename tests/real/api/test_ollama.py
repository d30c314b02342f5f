"""Ollama's API, through its own client."""

import json
import math

import ollama
import pytest

from tests.support.api_clients import user
from tests.support.api_samples import SCHEMA

GREEDY = {"temperature": 0, "num_predict": 3}
QUESTION = "What is the capital of France?"


def test_a_chat_whole_and_streamed(api):
    ask = {"model": "chat:latest", "messages": user(QUESTION), "options": GREEDY}
    whole = api.ollama.chat(**ask, logprobs=True, top_logprobs=2)
    *parts, last = api.ollama.chat(**ask, stream=True)
    assert whole.message.content == "".join(p.message.content for p in parts) == "The capital of"
    assert [len(score.top_logprobs) for score in whole.logprobs] == [2] * 3
    assert not any(part.done for part in parts)
    for end in (whole, last):
        assert (end.model, end.done, end.done_reason) == ("chat:latest", True, "length")
        assert (end.prompt_eval_count, end.eval_count) == (37, 3)
        assert end.total_duration > end.eval_duration > 0 < end.prompt_eval_duration


def test_generate_continues_from_its_context(api):
    first = api.ollama.generate("chat", QUESTION, system="Be brief.", options=GREEDY)
    second = api.ollama.generate("chat", "And of Italy?", context=first.context, options=GREEDY)
    history = [
        {"role": "system", "content": "Be brief."},
        *user(QUESTION),
        {"role": "assistant", "content": first.response},
        *user("And of Italy?"),
    ]
    chat = api.ollama.chat("chat", history, options=GREEDY)
    assert (second.response, second.prompt_eval_count) == (
        chat.message.content,
        chat.prompt_eval_count,
    )


def test_raw_text_and_a_suffix(api):
    raw = api.ollama.generate("chat", "1, 2, 3,", raw=True, options=GREEDY, logprobs=True)
    assert (raw.response, raw.context) == (" 4,", None)
    assert "".join(score.token for score in raw.logprobs) == " 4,"
    assert api.ollama.generate("tools", "def f(", suffix="):", options=GREEDY).eval_count
    with pytest.raises(ollama.ResponseError, match="no fill-in-the-middle"):
        api.ollama.generate("chat", "def f(", suffix="):")


def test_a_format_and_a_call(api):
    options = {"temperature": 0, "num_predict": 50}
    reply = api.ollama.chat("chat", user("Rome?"), format=SCHEMA, options=options)
    assert json.loads(reply.message.content)["city"] in ("Paris", "Rome")
    # The model is too small to choose a call unprompted, but it can imitate.
    call = {"function": {"name": "weather", "arguments": {"city": "Rome"}}}
    habit = [*user("Rome?"), {"role": "assistant", "tool_calls": [call]}] * 2 + user("Rome?")
    tools = [{"function": {"name": "weather", "parameters": SCHEMA}}]
    parts = api.ollama.chat("tools", habit, tools=tools, options=options, stream=True)
    made = [each.function for part in parts for each in part.message.tool_calls or ()]
    assert (made[0].name, made[0].arguments) == ("weather", {"city": "Rome"})


def test_thinking(api):
    messages = [*user("Hi"), {"role": "assistant", "thinking": "Let me"}]
    message = api.ollama.chat("tools", messages, think=True, options=GREEDY).message
    assert (bool(message.thinking), message.content) == (True, "")


def test_a_long_chat_loses_its_oldest_turns(api):
    history = [*user("a " * 100), {"role": "assistant", "content": "Yes."}] * 8 + user(QUESTION)
    assert 128 < api.ollama.chat("chat", history, options=GREEDY).prompt_eval_count < 512
    with pytest.raises(ollama.ResponseError, match="maximum context length is 512"):
        api.ollama.chat("chat", [*history, *user("a " * 600)])


def test_a_long_loop_of_calls_loses_its_oldest_ones(api):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    loop = [*user(QUESTION), *[call, {"role": "tool", "content": "a " * 80}] * 10]
    assert 128 < api.ollama.chat("tools", loop, options=GREEDY).prompt_eval_count < 512


def test_embeddings(api):
    reply = api.ollama.embed("embed", ["a cat", "", "a " * 900])
    assert reply.prompt_eval_count == 4 + 2 + 512
    assert api.ollama.embeddings("embed", "a cat").embedding == pytest.approx(
        reply.embeddings[0], abs=1e-3
    )
    (short,) = api.ollama.embed("embed", "a cat", dimensions=8).embeddings
    assert (len(short), math.hypot(*short)) == (8, pytest.approx(1))
    with pytest.raises(ollama.ResponseError, match="maximum context length is 512"):
        api.ollama.embed("embed", "a " * 900, truncate=False)


def test_what_is_shown_of_a_model(api):
    assert api.ollama.generate("chat").done_reason == "load"
    listed = {each.model: each for each in api.ollama.list().models}
    assert list(listed) == ["chat:latest", "embed:latest", "tools:latest"]
    assert listed["chat:latest"].details.parameter_size == "134.52M"
    assert [each.context_length for each in api.ollama.ps().models] == [512] * 3
    able = [api.ollama.show(name).capabilities for name in listed]
    assert able == [["completion"], ["embedding"], ["completion", "tools", "insert", "thinking"]]
