"""What Open Responses asks of replies, beyond what the SDK's types do."""

import pytest
from openai.types.responses import CompactedResponse, Response

from tests.support.api_clients import RESPONSE_EVENT, RESPONSES, error_of, turn, user
from tests.support.local_api import SCRIPT
from tests.support.response_sockets import Talk

NULLABLE = {
    *("completed_at", "incomplete_details", "previous_response_id", "instructions", "error"),
    *("usage", "max_output_tokens", "max_tool_calls", "safety_identifier", "prompt_cache_key"),
}
NEVER_NULL = {
    *("id", "object", "created_at", "status", "model", "output", "tools", "tool_choice", "text"),
    *("truncation", "parallel_tool_calls", "top_p", "temperature", "top_logprobs", "reasoning"),
    *("presence_penalty", "frequency_penalty", "store", "background", "service_tier", "metadata"),
}
PICTURE = "data:image/png;base64,AAAA"
LOOK = {"type": "function", "name": "look"}


def checked(response):
    Response.model_validate(response, strict=True)
    assert response.keys() >= NULLABLE
    assert [name for name in NEVER_NULL if response.get(name) is None] == []
    assert type(response["created_at"]) is int
    assert type(response["completed_at"]) is (int if response["usage"] else type(None))
    assert response["reasoning"].keys() >= {"effort", "summary"}
    assert response["text"]["format"]["type"]
    assert all(t.keys() >= {"description", "parameters", "strict"} for t in response["tools"])
    assert all(item["id"] and item["status"] for item in response["output"])
    return response


def replies(api, **body):
    """The same request whole, as a stream, and over a WebSocket."""
    events = api.events(RESPONSES, **body)
    with api.socket() as socket:
        (talk := Talk(socket)).create(**body)
        talk.ended()
    assert [event["type"] for event in events] == [event["type"] for event in talk.events]
    for event in events + talk.events:
        RESPONSE_EVENT.validate_python(event, strict=True)
        if "response" in event:
            checked(event["response"])
    found = [
        api.post(RESPONSES, **body).json(),
        events[-1]["response"],
        talk.events[-1]["response"],
    ]
    assert [checked(response)["status"] for response in found] == ["completed"] * 3
    return found


def said(role, content, **more):
    return {"type": "message", "role": role, "content": content} | more


@pytest.mark.parametrize(
    ("given", "roles"),
    [
        ("a", "user"),
        ([said("system", "a"), said("user", "b")], "system user"),
        ([*user("a"), said("assistant", "b"), *user("c")], "user assistant user"),
        (
            [
                *(said("assistant", "a", phase=p) for p in ("commentary", "final_answer")),
                *user("b"),
            ],
            "assistant user",
        ),
        (user([{"type": "input_image", "image_url": PICTURE}]), "user"),
    ],
    ids=["plain", "system", "turns", "phases", "image"],
)
def test_every_transport_gives_a_whole_response(api, given, roles):
    for response in replies(api, input=given):
        assert response["output"][0]["content"][0]["text"] == SCRIPT
    sent = api.backend.bodies()[-1]["messages"]
    assert [message["role"] for message in sent] == roles.split()
    assert (PICTURE in str(sent)) == (PICTURE in str(given))


def test_a_call_comes_with_its_tools_in_full(api):
    call = {"index": 0, "id": "c1", "function": {"name": "look", "arguments": "{}"}}
    api.backend.script.tokens = [("tool_calls", [call])]
    choice = {"type": "allowed_tools", "tools": [LOOK]}
    for response in replies(api, input="a", tools=[LOOK], tool_choice=choice):
        (item,) = response["output"]
        assert (item["type"], item["call_id"], item["arguments"]) == ("function_call", "c1", "{}")
        assert response["tool_choice"] == choice | {"mode": "auto"}


def test_a_compaction_needs_no_state_and_begins_a_new_chain(api):
    history = [*user("I am Ada."), said("assistant", "Noted.")]
    unnamed = api.http.post(f"{RESPONSES}/compact", json={"input": history})
    assert error_of(unnamed, 400)["param"] == "model"
    compacted = api.post(f"{RESPONSES}/compact", input=history, prompt_cache_key="k").json()
    CompactedResponse.model_validate(compacted, strict=True)
    assert [item["type"] for item in compacted["output"]] == ["compaction"]
    replies(api, input=compacted["output"] + user("Who am I?"), tools=[], store=False)
    assert "I am Ada." in str(api.backend.bodies()[-1]["messages"])


def test_a_response_that_compacted_can_be_continued(api):
    with api.socket() as socket:
        first = turn(socket, input=[*user("I am Ada."), {"type": "compaction_trigger"}])
        second = turn(socket, input="Who am I?", previous_response_id=first["id"])
    assert [item["type"] for item in second["output"]] == ["message"]
    (message,) = api.backend.bodies()[-1]["messages"]
    assert all(text in str(message) for text in ("I am Ada.", "Summary:", "Who am I?"))
