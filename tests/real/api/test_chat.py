import json
import re
from typing import Literal

import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.support.api_clients import CHAT, TEXT, error_of, user
from tests.support.api_samples import SAMPLES, SCHEMA

COUNT = user("Count from 1 to 30: 1, 2, 3,")
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
# The model is too small to choose a call unprompted, but it can imitate.
EARLIER = {"id": "c", "function": {"name": "weather", "arguments": '{"city": "Rome"}'}}
HABIT = [*user("Rome?"), {"role": "assistant", "tool_calls": [EARLIER]}] * 2 + user("Rome?")


class Place(BaseModel):
    city: Literal["Paris", "Rome"]


class Trip(BaseModel):
    """Book a trip."""

    to: Place


def test_whole_and_streamed_replies_agree(api):
    ask = {"model": "gpt-4o-mini", "messages": COUNT, "temperature": 0}
    api.whole(CHAT, **ask)
    whole, stream = api.whole(CHAT, **ask), api.stream(CHAT, **ask)
    assert whole.model == stream.chunks[0]["model"] == "gpt-4o-mini"
    assert whole.choices[0].message.content == stream.text() != ""
    assert whole.usage.model_dump(exclude_none=True) == stream.usage
    assert (whole.usage.completion_tokens, stream.finish()) == (6, "length")
    assert whole.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    unasked = api.stream(CHAT, **ask, stream_options=None, max_tokens=1)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in unasked.chunks)
    stop = stream.text()[3:8]
    stopped = api.stream(CHAT, **ask, stop=stop)
    assert (stopped.text(), stopped.finish()) == (stream.text().partition(stop)[0], "stop")


def test_a_seed_repeats_and_a_bias_steers(api):
    def text(**settings):
        reply = api.whole(CHAT, messages=COUNT, temperature=5, top_p=1, max_tokens=4, **settings)
        return reply.choices[0].message.content

    (token,) = api.post("/tokenize", content=" cat").json()["tokens"]
    assert text(logit_bias={token: 100}) == " cat" * 4
    assert text(seed=2**40) == text(seed=2**40) != text(seed=7)


def test_nulls_are_absent(api):
    nulls = dict.fromkeys(SAMPLES[CHAT])
    message = {"name": None, "tool_calls": None} | COUNT[0]
    assert api.whole(CHAT, **nulls | {"messages": [message], "max_tokens": 1}).choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context(api, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        api.openai.chat.completions.create(model="chat", messages=user("a " * 600), stream=stream)
    assert caught.value.code == "context_length_exceeded"
    assert "maximum context length is 512 tokens" in caught.value.message
    assert "has 631 input tokens" in caught.value.message


def test_several_choices_and_their_usage(api):
    ask = {"messages": COUNT, "n": 2, "max_tokens": 3, "ignore_eos": True}
    whole, stream = api.whole(CHAT, **ask), api.stream(CHAT, **ask)
    assert [choice.index for choice in whole.choices] == [0, 1]
    assert stream.finish(0) == stream.finish(1) == "length"
    assert whole.usage.completion_tokens == stream.usage["completion_tokens"] == 6
    assert "at most 2 choices" in error_of(api.post(CHAT, **ask | {"n": 3}), 400)["message"]


@pytest.mark.parametrize("top", [None, 2])
def test_logprobs(api, top):
    ask = {"messages": COUNT, "logprobs": True, "top_logprobs": top, "max_tokens": 2}
    (choice,) = api.whole(CHAT, **ask, temperature=0).choices
    assert "".join(score.token for score in choice.logprobs.content) == choice.message.content
    assert [len(score.top_logprobs) for score in choice.logprobs.content] == [top or 0] * 2
    assert api.stream(CHAT, **ask).choices()[1]["logprobs"]["content"][0]["logprob"] <= 0


def test_logprobs_beside_tools(api):
    ask = {"model": "tools", "tools": [CLOCK], "logprobs": True}
    ask["messages"] = [*COUNT, {"role": "assistant", "content": "1, 2, 3, 4, 5"}]
    (choice,) = api.whole(CHAT, **ask, temperature=0, max_tokens=3).choices
    assert [score.token for score in choice.logprobs.content] == [",", " ", "6"]


def test_text_that_might_have_begun_a_stop_string_is_not_lost_at_the_limit(api):
    messages = [*COUNT, {"role": "assistant", "content": "1, 2, 3, 4, 5"}]
    ask = {"temperature": 0, "max_tokens": 3, "stop": " 6!"}
    for path, given in ((CHAT, {"messages": messages}), (TEXT, {"prompt": "1, 2, 3, 4, 5"})):
        whole, stream = api.whole(path, **ask, **given), api.stream(path, **ask, **given)
        (choice,) = whole.choices
        assert (choice.message.content if path == CHAT else choice.text) == stream.text() == ", 6"
        assert whole.usage.completion_tokens == stream.usage["completion_tokens"] == 3
        assert choice.finish_reason == stream.finish() == "length"


def test_json_mode_and_schema(api):
    ask = {"messages": COUNT, "temperature": 0}
    reply = api.whole(CHAT, **ask, response_format={"type": "json_object"})
    assert reply.choices[0].message.content.lstrip().startswith("{")
    parsed = api.openai.chat.completions.parse(
        model="chat", response_format=Place, max_tokens=40, **ask
    )
    assert parsed.choices[0].message.parsed.city in ("Paris", "Rome")
    wrong = {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}
    assert "nonsense" in error_of(api.post(CHAT, **ask, response_format=wrong), 400)["message"]


@pytest.mark.parametrize(
    "rule", [{"pattern": r"^\d\-\w$"}, {"pattern": r'^"\\\/$', "maxLength": 2000}]
)
def test_schemas_that_engines_take_for_none_are_enforced(api, rule):
    form = {"type": "json_schema", "json_schema": {"schema": {"type": "string"} | rule}}
    reply = api.whole(CHAT, messages=COUNT, response_format=form, temperature=0, max_tokens=12)
    assert re.search(rule["pattern"], json.loads(reply.choices[0].message.content))


DIGIT = {"type": "string", "pattern": r"^\d$"}
CHAIN = {"properties": {"a": {"anyOf": [{"$ref": "#"}, {"const": 1}]}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("schema", "beginning"),
    [
        ({"type": "string", "pattern": "^([0-3]*,?){0,30}$"}, r'"[0-3,]*("|$)'),
        ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 2}, '"[a-z]{1,2}"'),
        ({"allOf": [{"$ref": "#/components/A"}], "components": {"A": DIGIT}}, r'"\d"'),
        ({"type": "integer", "exclusiveMinimum": -0.5, "maximum": 0}, "-?0"),
        (CHAIN, r'\{\s*"a"'),
    ],
)
def test_schemas_that_engines_misread_or_stall_on_are_enforced(api, schema, beginning):
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    reply = api.whole(CHAT, messages=COUNT, response_format=form, temperature=0, max_tokens=8)
    assert re.match(beginning, reply.choices[0].message.content)


def test_a_prefill_is_continued_and_not_repeated(api):
    messages = [*COUNT, {"role": "assistant", "content": "1, 2, 3, 4, 5"}]
    ask = {"messages": messages, "temperature": 0, "max_tokens": 3}
    assert api.whole(CHAT, **ask).choices[0].message.content == ", 6"
    assert api.stream(CHAT, **ask).text() == ", 6"


def test_a_named_tool_is_called(api, no_thinking):
    ask = {"model": "tools", "messages": user("Tell me a story."), "tools": [CLOCK, WEATHER]}
    ask |= {"temperature": 0, "max_tokens": 60, "logit_bias": no_thinking}
    (choice,) = api.whole(CHAT, **ask, tool_choice=WEATHER).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "weather"
    Place.model_validate_json(call.function.arguments)

    stream = api.stream(CHAT, **ask, tool_choice=CLOCK)
    deltas = [d["function"] for c in stream.choices() for d in c["delta"].get("tool_calls", ())]
    assert (deltas[0]["name"], stream.finish(), stream.text()) == ("clock", "tool_calls", "")
    assert json.loads("".join(delta["arguments"] for delta in deltas)) == {}

    (choice,) = api.whole(CHAT, **ask, tool_choice="required").choices
    assert choice.message.tool_calls[0].function.name in ("clock", "weather")
    unknown = {"type": "function", "function": {"name": "nope"}}
    assert "clock, weather" in error_of(api.post(CHAT, **ask, tool_choice=unknown), 400)["message"]


def test_a_call_that_the_model_chooses_is_parsed_and_streamed(api):
    with api.openai.chat.completions.stream(
        model="tools",
        messages=HABIT,
        tools=[WEATHER],
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=50,
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert Place.model_validate_json(call.function.arguments)


def test_with_a_format_the_model_may_call_or_answer(api, no_thinking):
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": [7]}}}
    ask = {"model": "tools", "messages": HABIT, "tools": [WEATHER], "response_format": form}
    ask |= {"temperature": 0, "max_tokens": 50}
    (seven,) = api.post("/tokenize", content="7").json()["tokens"]
    (choice,) = api.whole(CHAT, **ask, logit_bias=no_thinking | {seven: -100}).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    Place.model_validate_json(call.function.arguments)

    cut = api.whole(CHAT, **ask | {"max_tokens": 3}, logit_bias=no_thinking | {seven: -100})
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("", "length")

    stream = api.stream(CHAT, **ask, logit_bias=no_thinking | {seven: 100})
    assert (json.loads(stream.text()), stream.finish()) == (7, "stop")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_call_that_a_stop_string_cut_is_not_reported_as_made(api, no_thinking, mode):
    ask = {"model": "tools", "messages": HABIT, "tools": [WEATHER], "tool_choice": mode}
    ask |= {"logit_bias": no_thinking} if mode == "required" else {}
    (choice,) = api.whole(CHAT, **ask, stop="}", temperature=0, max_tokens=50).choices
    assert "city" in choice.message.tool_calls[0].function.arguments
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    "rule", [{"tool_choice": "required"}, {"response_format": {"type": "json_object"}}]
)
def test_a_prefill_cannot_begin_a_call(api, rule):
    messages = [*HABIT, {"role": "assistant", "content": "{"}]
    response = api.post(CHAT, model="tools", messages=messages, tools=[WEATHER], **rule)
    assert error_of(response, 400)["param"] == "messages"


def test_a_prefill_that_calls_an_unknown_tool_is_a_400(api):
    begun = {"role": "assistant", "content": '<tool_call>\n{"name": "nope", "arguments": {'}
    response = api.post(
        CHAT, model="tools", messages=[*COUNT, begun], tools=[WEATHER], max_tokens=3
    )
    assert "must name one of 'tools'" in error_of(response, 400)["message"]


def test_what_the_model_lacks_is_a_400(api):
    for choice in ("required", "auto"):
        error = error_of(api.post(CHAT, messages=COUNT, tools=[WEATHER], tool_choice=choice), 400)
        assert "template of 'chat' has no tool support" in error["message"]
    assert api.whole(CHAT, messages=COUNT, tools=[WEATHER], tool_choice="none", max_tokens=1)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}
    assert error_of(api.post(CHAT, messages=user([image])), 400)["code"] == "images_not_supported"
    audio = {"type": "input_audio", "input_audio": {"data": "QUJD", "format": "wav"}}
    assert "audio" in error_of(api.post(CHAT, messages=user([audio])), 400)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_awkward_histories_are_served(api, stream):
    cut_off = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": "Pa'}}
    messages = [
        *user("Hi"),
        {"role": "assistant", "content": None, "tool_calls": [cut_off]},
        {"role": "tool", "tool_call_id": "c", "content": "Bad call"},
        {"role": "developer", "content": "Be brief."},
        *user("Again"),
    ]
    ask = {"model": "tools", "max_tokens": 1, "stream": stream}
    assert api.post(CHAT, messages=messages, **ask).status_code == 200
    error = error_of(api.post(CHAT, messages=user("forbidden"), **ask), 400)
    assert error["message"].endswith("refused these messages: That word is forbidden.")


def test_reasoning_content(api):
    messages = [*COUNT, {"role": "assistant", "reasoning_content": "Let me"}]
    ask = {"model": "tools", "messages": messages, "max_tokens": 3, "temperature": 0}
    stream = api.stream(CHAT, **ask)
    assert stream.text(field="reasoning_content")
    assert not stream.text()
    assert api.whole(CHAT, **ask).choices[0].message.reasoning_content


def test_langchain(api, no_thinking):
    def chat(name, **settings):
        return ChatOpenAI(
            base_url=f"{api.url}/v1", api_key="-", model=name, temperature=0, **settings
        )

    reply = chat("chat").invoke(COUNT)
    assert reply.usage_metadata["output_tokens"] == 6
    assert "".join(chunk.content for chunk in chat("chat").stream(COUNT))
    assert chat("chat", use_responses_api=True).invoke(COUNT).text
    model = chat("tools", max_tokens=70, logit_bias=no_thinking)
    booked = model.with_structured_output(Trip, method="function_calling")
    assert booked.invoke("To Rome").to.city in ("Paris", "Rome")


def test_a_prefill_of_a_format_that_would_abort_the_engine_is_a_400(api):
    def ask(begun):
        messages = [*user("Where?"), {"role": "assistant", "content": begun}]
        return api.post(CHAT, messages=messages, response_format={"type": "json_object"})

    restarts = api.backend.snapshot("chat").restarts
    assert "control tokens" in error_of(ask('{"city": "<|im_end|>'), 400)["message"]
    assert ask('{"city": "<b>').status_code == 200
    assert api.backend.snapshot("chat").restarts == restarts
