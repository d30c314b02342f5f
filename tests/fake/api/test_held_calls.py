"""Calls of a strict tool that the model chooses, with a rule that only a required call enforces."""

import json

import pytest

from serve_app.errors import Paused
from tests.support.api_clients import CHAT, events_in, user
from tests.support.fake_script import Cut, Raw
from tests.support.fake_wire import event, timings
from tests.support.local_api import PROMPT_TOKENS, model

PRICE = {"type": "number", "exclusiveMinimum": 0}
SCHEMA = {"type": "object", "properties": {"price": PRICE}, "required": ["price"]}
SELL = {"name": "sell", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": each} for each in (SELL, {"name": "look"})]
ASK = {"messages": user("go"), "tools": TOOLS}
BAD, GOOD, OTHER = '{"price": -1}', '{"price": 2.5}', '{"at": "it"}'
AGAIN = [("content", text) for text in ('{"name": "sell", "arguments": ', GOOD[:9], GOOD[9:], "}")]
START = [("reasoning_content", "Hm."), ("content", "Selling.")]
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


def call(index, name, arguments):
    first = {"name": name, "arguments": arguments[:4]}
    opening = {"index": index, "id": f"id{index}", "type": "function", "function": first}
    rest = {"index": index, "function": {"arguments": arguments[4:]}}
    return [("tool_calls", [opening]), ("tool_calls", [rest])]


DRAFT = [*START, *call(0, "sell", BAD)]


def arm(api, *steps, tokens=AGAIN):
    api.backend.calls.clear()
    api.backend.script.unplanned = "/tokenize", "/apply-template"
    api.backend.script.tokens, api.backend.script.plan = tokens, list(steps)


def answer(api, streamed, **ask):
    """Each choice's texts, calls and finish reason, and the usage."""
    ask = (
        ASK
        | ask
        | ({"stream": True, "stream_options": {"include_usage": True}} if streamed else {})
    )
    response = api.post(CHAT, **ask)
    assert (response.status_code, response.headers.get("x-drover-ignored")) == (200, None)
    chunks = list(events_in(response.iter_lines()))[:-1] if streamed else [response.json()]
    choices = [["", [], None] for _ in range(ask.get("n", 1))]
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        found, said = choices[choice["index"]], choice.get("delta") or choice.get("message", {})
        assert found[2] is None
        found[0] += (said.get("reasoning_content") or "") + (said.get("content") or "")
        for piece in said.get("tool_calls") or ():
            found[1] += [[piece["id"], ""]] if "id" in piece else []
            assert not streamed or piece["index"] == len(found[1]) - 1
            found[1][-1][1] += piece["function"]["arguments"]
        found[2] = choice["finish_reason"]
    usage = chunks[-1]["usage"]
    assert usage["prompt_tokens"] == PROMPT_TOKENS
    assert api.record(response).generated_tokens == usage["completion_tokens"]
    return choices, usage["completion_tokens"]


@both_ways
def test_a_good_call_is_written_once(api, streamed):
    arm(api, [*START, *call(0, "sell", GOOD)])
    assert answer(api, streamed) == ([["Hm.Selling.", [["id0", GOOD]], "tool_calls"]], 4)
    assert len(api.backend.calls) == 1


@both_ways
def test_bad_calls_are_written_again_and_the_others_are_kept(api, streamed):
    made = [("look", OTHER), ("sell", BAD), ("look", OTHER), ("sell", GOOD), ("sell", "{}")]
    arm(api, START + [token for n, each in enumerate(made) for token in call(n, *each)])
    calls = [[f"id{n}", OTHER if name == "look" else GOOD] for n, (name, _) in enumerate(made)]
    found = answer(api, streamed, max_tokens=50, stop=["\n"])
    assert found == ([["Hm.Selling.", calls, "tool_calls"]], 12 + 2 * len(AGAIN))
    first, second, third = api.backend.bodies()
    assert (second["max_tokens"], third["max_tokens"], "stop" in second) == (38, 34, False)
    assert (second["tools"], second["tool_choice"]) == (first["tools"], "none")
    assert "look" not in json.dumps(second["json_schema"])
    _, draft, fault = second["messages"]
    assert (draft["content"], draft["tool_calls"][0]["function"]["arguments"]) == ("Selling.", BAD)
    assert "$.price" in fault["content"]


def test_only_a_held_calls_arguments_wait(api):
    tokens = [*call(0, "sell", GOOD), *call(1, "look", OTHER), *call(2, "sell", BAD)]
    pieces = api.backend.script.recite(CHAT, tokens=tokens)
    arm(api, Raw(200, [*pieces[:8], None, *pieces[8:]]))
    arguments = ""
    with api.open(CHAT, **ASK) as response:
        for chunk in events_in(response.iter_lines()):
            deltas = [] if chunk == "[DONE]" else [choice["delta"] for choice in chunk["choices"]]
            for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
                arguments += piece["function"]["arguments"]
                if piece.get("id") == "id2":
                    assert arguments == GOOD + OTHER
                    api.backend.script.released.append(0)
    assert arguments == GOOD + OTHER + GOOD


@both_ways
@pytest.mark.parametrize(("limit", "arguments"), [(3, BAD[:4]), (4, ""), (6, ""), (8, GOOD[:9])])
def test_a_reply_ends_where_its_tokens_run_out(api, streamed, limit, arguments):
    arm(api, DRAFT + call(1, "look", OTHER))
    found = answer(api, streamed, max_tokens=limit)
    assert found == ([["Hm.Selling.", [["id0", arguments]], "length"]], limit)


@both_ways
def test_a_full_context_ends_the_reply_too(api, streamed):
    error = {"type": "exceed_context_size_error", "message": "", "n_prompt_tokens": 9, "n_ctx": 8}
    arm(api, DRAFT, Raw(400, [json.dumps({"error": error})]))
    assert answer(api, streamed) == ([["Hm.Selling.", [["id0", ""]], "length"]], 4)


@both_ways
def test_each_choice_has_its_own_calls_and_tokens(serve, streamed):
    api, chunks = serve(model(slots=2, facts={"tools": True})), []
    for index, tokens in [(1, DRAFT), (0, call(0, "sell", GOOD))]:
        choices = [{"delta": dict([token])} for token in tokens] + [{"finish_reason": "tool_calls"}]
        chunks += [event({"choices": [{"index": index} | choice]}) for choice in choices]
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": len(tokens)}
        chunks.append(event({"usage": usage, "timings": timings(PROMPT_TOKENS, 0, len(tokens))}))
    arm(api, Raw(200, chunks))
    wanted = [[text, [["id0", GOOD]], "tool_calls"] for text in ("", "Hm.Selling.")]
    assert answer(api, streamed, n=2, max_tokens=20) == (wanted, 10)
    second = api.backend.bodies()[1]
    assert (second["max_tokens"], "n" in second, api.backend.calls[1].slots) == (16, False, 1)


@both_ways
def test_an_engine_may_be_lost_in_either_call(api, streamed):
    wanted = [["Hm.Selling.", [["id0", GOOD]], "tool_calls"]], 8
    arm(api, DRAFT, Cut(4, events=True))
    assert answer(api, streamed) == wanted
    assert api.records[-1].failovers == 1
    pieces = api.backend.script.recite(CHAT, tokens=DRAFT)
    arm(api, Raw(200, pieces[:5]), DRAFT)
    assert answer(api, streamed, max_tokens=20) == wanted
    assert api.backend.bodies()[-1]["max_tokens"] == 16


@both_ways
def test_the_second_call_may_be_paused(api, streamed):
    arm(api, DRAFT)
    api.backend.errors = [None, Paused("Another key's turn.")]
    assert answer(api, streamed) == ([["Hm.Selling.", [["id0", GOOD]], "tool_calls"]], 8)


@both_ways
@pytest.mark.parametrize(
    ("path", "ask"),
    [
        ("/v1/responses", {"input": "go", "tools": [{"type": "function"} | SELL]}),
        (
            "/v1/messages",
            ASK
            | {
                "max_tokens": 50,
                "tools": [{"name": "sell", "input_schema": SCHEMA, "strict": True}],
            },
        ),
        ("/api/chat", ASK),
    ],
)
def test_every_protocol_sees_only_the_second_call(api, streamed, path, ask):
    arm(api, DRAFT)
    response = api.post(path, **ask, stream=streamed)
    assert (response.status_code, len(api.backend.calls)) == (200, 2)
    assert ":-1" not in response.text.replace(" ", "")
    assert ("2.5" in response.text, ": -1" in response.text, ":-1" in response.text) == (
        True,
        False,
        False,
    )
