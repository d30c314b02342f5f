"""The Responses and Messages routes, through their SDKs."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response
from pydantic import TypeAdapter

from tests.support.api_clients import CHAT, RESPONSE_EVENT, error_of, turn, user
from tests.support.api_samples import SAMPLES, SCHEMA

QUESTION = "Count from 1 to 30: 1, 2, 3,"
MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent)
THOUGHT = {"type": "thinking", "thinking": "Let me", "signature": ""}


def response_events(api, **body):
    events = api.events("/v1/responses", temperature=0, **body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [RESPONSE_EVENT.validate_python(event, strict=True) for event in events]


def message_events(api, **body):
    events = api.events("/v1/messages", temperature=0, **body)
    return [MESSAGE_EVENT.validate_python(event, strict=True) for event in events]


def test_responses(api):
    ask = {"model": "chat", "input": QUESTION, "max_output_tokens": 3}
    events = response_events(api, **ask, top_logprobs=1)
    with api.openai.responses.stream(**ask, temperature=0) as stream:
        assembled = stream.get_final_response()
    whole = Response.model_validate(
        api.post("/v1/responses", **ask, temperature=0).json(), strict=True
    )
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert "".join(event.delta for event in deltas) == events[-1].response.output_text
    assert all(event.logprobs for event in deltas)
    assert whole.output_text == assembled.output_text != ""
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert whole.usage.output_tokens == 3
    assert "stores nothing" in error_of(api.http.get(f"/v1/responses/{whole.id}"), 400)["message"]


def test_responses_with_tools_and_reasoning(api, no_thinking):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    ask = {"model": "tools", "tools": tools, "max_output_tokens": 60}
    choice = {"type": "function", "name": "weather"}
    events = response_events(api, **ask, input="Rome?", tool_choice=choice, logit_bias=no_thinking)
    (call,) = events[-1].response.output
    assert (call.name, events[-1].response.status) == ("weather", "completed")
    assert "".join(getattr(event, "delta", "") for event in events) == call.arguments
    assert json.loads(call.arguments)["city"] in ("Paris", "Rome")
    assert call.status == "completed"
    cut = {"input": "Rome?", "tool_choice": choice, "logit_bias": no_thinking, "stop": "}"}
    assert response_events(api, **ask, **cut)[-1].response.output[0].status == "incomplete"
    history = [
        *user("Rome?"),
        call.model_dump(exclude_none=True),
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Let me"}]},
    ]
    final = response_events(api, **ask | {"max_output_tokens": 2}, input=history)[-1].response
    assert [item.type for item in final.output] == ["reasoning"]
    assert final.usage.input_tokens > events[-1].response.usage.input_tokens + 20


def test_a_custom_tool_in_a_namespace(api, no_thinking):
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "edit"}]}]
    ask = {"model": "tools", "input": "Say yes.", "tools": tools}
    steer = {"tool_choice": "required", "logit_bias": no_thinking | {'"}': 15}}
    response = response_events(api, **ask, **steer, max_output_tokens=60)[-1].response
    (call,) = response.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "edit")
    counted = api.openai.responses.input_tokens.count(**ask).input_tokens
    assert counted == response.usage.input_tokens


def test_a_conversation_on_a_websocket_is_read_once(api):
    ask = {"model": "chat", "temperature": 0, "max_output_tokens": 3}
    with api.socket() as socket:
        warmed = turn(socket, **ask, input="My name is Ada.", generate=False)
        first = turn(socket, **ask, input=[], previous_response_id=warmed["id"])
        second = turn(socket, **ask, input="Again?", previous_response_id=first["id"])
    assert (warmed["output"], warmed["usage"]["output_tokens"]) == ([], 0)
    for earlier, later in ((warmed, first), (first, second)):
        cached = later["usage"]["input_tokens_details"]["cached_tokens"]
        assert cached >= earlier["usage"]["input_tokens"] - 1


def read_until(socket, kind):
    while (event := socket.recv()).type != kind:
        assert event.type not in ("error", "response.steer.failed"), event
    return event


def test_the_sdk_steers_a_response(api):
    with api.openai.responses.connect() as socket:
        socket.response.create(model="chat", input=QUESTION, temperature=0, max_output_tokens=8)
        socket.response.steer(previous_response_id=socket.recv().response.id, input="Backwards.")
        first, second = (read_until(socket, "response.completed").response for _ in range(2))
    assert (second.previous_response_id, second.max_output_tokens) == (first.id, 8)
    assert second.output_text and second.usage.input_tokens > first.usage.total_tokens
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1


def test_a_steer_follows_the_result_of_a_call(api, no_thinking):
    tool = {"type": "function", "name": "weather"}
    ask = {"model": "tools", "tools": [tool | {"parameters": SCHEMA}], "max_output_tokens": 60}
    with api.openai.responses.connect() as socket:
        create = {"type": "response.create", "input": "Rome?", "tool_choice": tool} | ask
        socket.send(create | {"temperature": 0, "logit_bias": no_thinking})
        first = socket.recv().response.id
        socket.response.steer(previous_response_id=first, input="In Kelvin.")
        (stub,) = read_until(socket, "response.steer.pending").required_input
        result = stub.to_dict() | {"output": "Sunny"}
        socket.response.create(
            model="tools", previous_response_id=first, input=[result], max_output_tokens=2
        )
        assert read_until(socket, "response.completed").response.previous_response_id == first
    sent = json.loads(api.backend.calls[-1].body)["messages"]
    assert [(m["role"], m["content"]) for m in sent[2:]] == [
        ("tool", "Sunny"),
        ("user", "In Kelvin."),
    ]


def test_the_oldest_turns_give_way_only_when_that_is_asked_for(api):
    history = [*user("a " * 100), {"role": "assistant", "content": "Yes."}] * 8 + user("Hi")
    ask = {"input": history, "instructions": "Be brief.", "max_output_tokens": 1}
    assert error_of(api.post("/v1/responses", **ask), 400)["code"] == "context_length_exceeded"
    response = api.post("/v1/responses", **ask, truncation="auto")
    assert response.headers["x-drover-ignored"] == "oldest_messages"
    assert 128 < response.json()["usage"]["input_tokens"] <= 448


def test_a_changing_billing_line_costs_no_cache(api):
    def ask(mark):
        system = [f"x-anthropic-billing-header: cch={mark};", "Be brief. " * 30]
        blocks = [{"type": "text", "text": text} for text in system]
        return api.anthropic.messages.create(
            model="chat", system=blocks, messages=user("Hi"), max_tokens=0
        )

    first, second = ask("a1"), ask("b2")
    assert (first.content, first.usage.output_tokens, second.usage.input_tokens) == ([], 0, 1)


def test_messages(api):
    ask = {"model": "chat", "messages": user(QUESTION), "system": "Be brief."}
    events = message_events(api, **ask, max_tokens=3)
    assert [event.type for event in events] == [
        *("message_start", "content_block_start", *["content_block_delta"] * 3),
        *("content_block_stop", "message_delta", "message_stop"),
    ]
    raw = api.post("/v1/messages", **ask, max_tokens=3, temperature=0).json()
    whole = Message.model_validate(raw, strict=True)
    assert (whole.stop_reason, whole.usage.output_tokens, whole.model) == ("max_tokens", 3, "chat")
    counted = api.anthropic.messages.count_tokens(**ask).input_tokens
    for usage in (whole.usage, events[0].message.usage):
        assert usage.input_tokens + usage.cache_read_input_tokens == counted
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        api.anthropic.messages.create(model="chat", messages=user("a " * 600), max_tokens=1)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        api.anthropic.messages.create(model="nope", messages=user("a"), max_tokens=1)


def test_messages_say_which_sequence_stopped_them(api):
    messages = [*user(QUESTION), {"role": "assistant", "content": "1, 2, 3, 4, 5"}]
    ask = {"model": "chat", "messages": messages, "max_tokens": 99, "stop_sequences": ["x", ", 7"]}
    ask["extra_body"] = {"temperature": 0}
    with api.anthropic.messages.stream(**ask) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, api.anthropic.messages.create(**ask)):
        assert (message.content[0].text, message.usage.output_tokens) == (", 6", 6)
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ", 7")


def test_messages_with_tools_and_thinking(api):
    ask = SAMPLES["/v1/messages"] | {"model": "tools", "max_tokens": 60}
    ask["extra_body"] = {"temperature": 0}
    with api.anthropic.messages.stream(**ask) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[-1].name) == ("tool_use", "weather")
    assert message.content[-1].input["city"] in ("Paris", "Rome")
    messages = [*user("Hi"), {"role": "assistant", "content": [THOUGHT]}]
    events = message_events(api, model="tools", messages=messages, max_tokens=2)
    assert (events[1].content_block.type, events[2].delta.type) == ("thinking", "thinking_delta")


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/nowhere"},
        {"type": "string", "pattern": "^(a$"},
        {"type": "object", "properties": 3},
        {"type": "array", "items": {}, "minItems": "x"},
        {"enum": 5},
        {"enum": []},
        {"type": "string", "minLength": 5, "maxLength": 2},
        {"type": "integer", "minimum": 5, "maximum": 2},
    ],
)
def test_a_broken_schema_is_never_a_5xx(api, schema):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
    for path, body in (
        (
            CHAT,
            {"messages": user("a"), "response_format": {"type": "json_object", "schema": schema}},
        ),
        (CHAT, {"messages": user("a"), "tools": tools}),
        ("/completion", {"prompt": "a", "json_schema": schema}),
    ):
        response = api.post(path, model="tools", max_tokens=1, **body)
        assert response.status_code in (200, 400), response.text
