"""What coding agents send, and the shapes in which they expect calls back."""

import json

import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from openai.types.responses import Response
from pydantic import TypeAdapter

from tests.support.api_clients import CHAT, MESSAGES, RESPONSE_EVENT, RESPONSES, error_of, user
from tests.support.local_api import model

HI = {"messages": user("go")}
TEXT = 'line "one"\n😀 \\'
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}


def calling(api, name, arguments):
    first = {"id": "c", "type": "function", "function": {"name": name}}
    rest = [{"function": {"arguments": character}} for character in json.dumps(arguments)]
    api.backend.script.tokens = [("tool_calls", [{"index": 0} | c]) for c in (first, *rest)]


def offered(api):
    return [tool["function"]["name"] for tool in api.backend.bodies()[-1].get("tools", ())]


@pytest.mark.parametrize(
    ("tool", "name", "arguments", "item"),
    [
        (
            {"type": "custom", "name": "edit"},
            "edit",
            {"input": TEXT},
            {"type": "custom_tool_call", "name": "edit", "input": TEXT},
        ),
        (
            {"type": "namespace", "name": "notes", "tools": [{"type": "function", "name": "add"}]},
            "notes__add",
            {},
            {"type": "function_call", "namespace": "notes", "name": "add", "arguments": "{}"},
        ),
        (
            {"type": "tool_search", "execution": "client"},
            "tool_search",
            {"query": "a"},
            {"type": "tool_search_call", "arguments": {"query": "a"}},
        ),
    ],
)
def test_a_response_calls_a_tool_in_its_own_shape(api, tool, name, arguments, item):
    calling(api, name, arguments)
    ask = {"input": "go", "tools": [tool, {"type": "web_search"}]}
    whole, events = api.post(RESPONSES, **ask), api.events(RESPONSES, **ask)
    assert (offered(api), whole.headers["x-drover-ignored"]) == ([name], "tools.web_search")
    Response.model_validate(whole.json(), strict=True)
    for event in events:
        RESPONSE_EVENT.validate_python(event, strict=True)
    for (found,) in (whole.json()["output"], events[-1]["response"]["output"]):
        assert item.items() <= found.items()
    if "input" in item:
        assert "".join(event.get("delta", "") for event in events) == TEXT

    api.post(RESPONSES, **ask | {"input": [*user("go"), found, *user("more")]})
    (sent,) = api.backend.bodies()[-1]["messages"][1]["tool_calls"]
    assert (sent["function"]["name"], json.loads(sent["function"]["arguments"])) == (
        name,
        arguments,
    )


def test_an_update_changes_the_tools(api):
    a, b, c = ({"type": "function", "name": name} for name in "abc")
    history = user("go")
    for change, left in (
        ({"remove": [a]}, ["b"]),
        ({"add": [{"definition": c}]}, ["b", "c"]),
        ({"replace": [{"reference": a}]}, ["a"]),
    ):
        history.append({"type": "configuration_update", "tools": change})
        api.post(RESPONSES, input=history, tools=[a, b])
        assert offered(api) == left


def test_a_chat_has_custom_tools_and_the_older_functions(api):
    calling(api, "edit", {"input": TEXT})
    ask = HI | {"tools": [{"type": "custom", "custom": {"name": "edit"}}]}
    assert api.whole(CHAT, **ask).choices[0].message.tool_calls[0].custom.input == TEXT
    deltas = [
        d for c in api.stream(CHAT, **ask).choices() for d in c["delta"].get("tool_calls", ())
    ]
    assert "".join(delta["custom"]["input"] for delta in deltas) == TEXT
    (choice,) = api.whole(CHAT, **HI, functions=[{"name": "edit"}]).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "edit")
    assert api.stream(CHAT, **HI, functions=[{"name": "edit"}]).finish() == "function_call"


def test_a_deferred_tool_is_offered_once_it_is_referred_to(api):
    calling(api, "late", {"a": 1})
    tools = [{"name": "search"}, {"name": "late", "defer_loading": True}]
    api.post(MESSAGES, **HI, tools=tools, max_tokens=99)
    assert offered(api) == ["search"]
    use = {"type": "tool_use", "id": "t", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "late"}]
    result = {"type": "tool_result", "tool_use_id": "t", "content": found}
    ask = {"messages": [*user("go"), {"role": "assistant", "content": [use]}, *user([result])]}
    whole = api.post(MESSAGES, **ask, tools=tools, max_tokens=99).json()
    assert offered(api) == ["search", "late"]
    assert Message.model_validate(whole, strict=True).content[0].input == {"a": 1}
    events = api.events(MESSAGES, **ask, tools=tools, max_tokens=99)
    assert TypeAdapter(list[RawMessageStreamEvent]).validate_python(events, strict=True)


@pytest.mark.parametrize("name", ["x-claude-code-session-id", "session-id", "x-session-affinity"])
def test_a_session_keeps_its_replica_when_its_first_message_changes(api, name):
    for session, text in (("s1", "a"), ("s1", "b"), ("s2", "a")):
        api.post(CHAT, {name: session}, messages=user(text))
    first, compacted, other = (call.affinity for call in api.backend.calls)
    assert first == compacted != other


def test_hints_are_named_in_a_header_of_bounded_size(api):
    response = api.post(RESPONSES, input="go", store=True, text={"verbosity": "low"})
    assert (response.headers["x-drover-ignored"], response.json()["store"]) == (
        "store, text.verbosity",
        False,
    )
    odd = {f"é\r\n{n}" + "x" * 900: 1 for n in range(99)}
    header = api.post(CHAT, **HI, **odd).headers["x-drover-ignored"]
    assert header.startswith("%C3%A9%0D%0A") and header.endswith("...") and len(header) < 2100


def test_only_an_image_that_is_asked_about_is_refused(serve):
    api = serve(model())
    assert error_of(api.post(CHAT, messages=user([IMAGE])), 400)["code"] == "images_not_supported"
    later = [*user([IMAGE]), {"role": "assistant", "content": "Hm"}, *user("Thanks")]
    assert api.post(CHAT, messages=later).headers["x-drover-ignored"] == "images"
    assert "An image is left out" in api.backend.bodies()[0]["messages"][0]["content"]


def test_awkward_histories(api):
    thought = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes."}]
    replies = [{"role": "assistant", "content": content} for content in (thought, "Also,")]
    body = json.dumps({"messages": [*user("half \ud83d"), *replies]})
    assert api.http.post(CHAT, content=body).status_code == 200
    joined = {"role": "assistant", "content": "Yes.\n\nAlso,", "reasoning_content": "Hm"}
    assert api.backend.bodies()[0]["messages"] == [*user("half \ufffd"), joined]


def test_what_clients_read_beside_the_text(api):
    response = api.post("/chat/completions", **HI)
    assert response.json()["choices"][0]["message"]["refusal"] is None
    assert response.headers["request-id"] == response.headers["x-request-id"]
    assert {chunk["usage"] for chunk in api.stream(CHAT, **HI).chunks[:-1]} == {None}
    (entry,) = api.http.get("/models").json()["data"]
    assert entry["max_model_len"] == entry["context_length"] == entry["meta"]["n_ctx"] == 4096
    page = api.http.get("/v1/models", headers={"anthropic-version": "2023-06-01"}).json()
    assert (page["has_more"], page["first_id"], page["last_id"]) == (False, "m", "m")
    listed = ModelInfo.model_validate_json(json.dumps(page["data"][0]), strict=True)
    assert listed.max_input_tokens == 4096
