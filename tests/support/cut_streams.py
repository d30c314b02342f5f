"""Streams of tool calls, JSON and grammars on a real engine, which is killed under them."""

import json
import re
from collections import defaultdict
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import jsonschema

from tests.support.api_clients import CHAT, MESSAGES, RESPONSES, TEXT, events_in, user
from tests.support.local_api import EngineBackend, serving

TEMPLATES = Path(__file__).parents[1] / "real" / "api"
OLLAMA, NATIVE = "/api/chat", "/completion"
END_OF_TURN = 2
ARGUMENTS = {"city": "Rome, in Italy", "days": [4, 1, 7]}


class KillingBackend(EngineBackend):
    """Kills the engine once a request's reply has come to a given token."""

    def __init__(self, binary):
        super().__init__(binary)
        self.cuts = {}  # By request id.

    @asynccontextmanager
    async def call(self, model, call, avoid, taken):
        async with super().call(model, call, avoid, taken) as reply:
            cut = self.cuts.pop(call.request_id, None)
            yield replace(reply, body=self._cut(model, reply.body, cut)) if cut else reply

    async def _cut(self, model, body, token):
        waiting, killed = b"", False
        async for chunk in body:
            *events, waiting = (waiting + chunk).split(b"\n\n")
            for event in [] if killed else events:
                count = re.search(rb'"predicted_n":(\d+)', event)
                if killed := bool(
                    count and b"prompt_progress" not in event and int(count[1]) > token
                ):
                    self.kill(model)
                    break
                yield event + b"\n\n"


@contextmanager
def serving_both_forms(binary, weights):
    backend = KillingBackend(binary)
    try:
        for name in ("tools", "tagged"):
            # A later --seed wins, and -1 leaves the choice to Drover.
            template, seed = str(TEMPLATES / f"{name}.jinja"), ["--seed", "-1"]
            backend.add(
                name, weights, context=1024, slots=3, chat_template=template, engine_args=seed
            )
        at_once = mock.patch("serve_app.engine.supervisor.backoff_s", return_value=0)
        with at_once, serving(backend) as api:
            yield api
    finally:
        backend.close()


@dataclass
class Heard:
    """What a client made of a stream."""

    text: str = ""
    reasoning: str = ""
    calls: dict = field(default_factory=lambda: defaultdict(str))
    ids: list = field(default_factory=list)
    error: object = None


@dataclass(frozen=True)
class Kind:
    path: str
    body: dict
    tokens: int
    """About how long a reply is."""
    schema: dict | None = None
    pattern: str = ""
    calls: bool = False
    model: str = "tools"

    @property
    def limit(self):
        return 2 * self.tokens + 60

    def problem(self, heard):
        """What is wrong with the reply, if anything."""
        if heard.error:
            return f"an error: {heard}"
        if not len(set(heard.ids)) == len(heard.ids) == len(heard.calls) >= self.calls:
            return f"no call, or wrong ids: {heard}"
        if self.pattern:
            return "" if re.fullmatch(self.pattern, heard.text) else f"not the grammar's: {heard}"
        try:
            for text in heard.calls.values() or [heard.text]:
                jsonschema.validate(json.loads(text), self.schema)
        except (ValueError, jsonschema.ValidationError):
            return f"not valid: {heard}"
        return ""


def kinds(days):
    """Each kind of stream, with a list of this many numbers in its reply."""
    numbers = {"type": "array", "items": {"enum": [*range(10)]}, "minItems": days, "maxItems": days}
    schema = {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 24}, "days": numbers},
        "required": ["city", "days"],
        "additionalProperties": False,
    }
    tool = {"name": "plan", "parameters": schema}
    tools = {"tools": [{"type": "function", "function": tool}]}
    asked, size = user("Plan a trip, as JSON."), 10 + 3 * days
    form = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    # After its JSON, so small a model would write white space for ever.
    ends = {"logit_bias": {END_OF_TURN: 100}}
    grammar = {"grammar": f'root ::= "(" [0-9] ("," [0-9]){{{days}}} ")"'}
    listed = {"tokens": 2 * days, "pattern": rf"\(\d(,\d){{{days}}}\)"}

    def habit(count=1, **said):
        """The model is too small to choose a call unprompted, but it can imitate."""
        call = {"id": "c", "function": {"name": "plan", "arguments": json.dumps(ARGUMENTS)}}
        turn = [*user("Rome?"), {"role": "assistant", "tool_calls": [call] * count} | said]
        return tools | {"messages": turn * 2 + user("Rome?"), "parallel_tool_calls": count > 1}

    def shown(answer):
        return {
            "messages": [*asked, {"role": "assistant", "content": json.dumps(answer)}] * 2 + asked
        }

    def json_of(path, body, tokens=size, **more):
        return Kind(path, body, tokens, schema, **more)

    def calls_of(path, body, tokens=size + 20):
        return json_of(path, body, tokens, calls=True)

    forced = {"messages": asked, "tool_choice": "required"} | tools | ends
    return {
        "json_schema": json_of(CHAT, {"messages": asked} | form | ends),
        "json_object": Kind(
            CHAT,
            shown(ARGUMENTS) | {"response_format": {"type": "json_object"}} | ends,
            20,
            {"type": "object"},
        ),
        "grammar": Kind(CHAT, {"messages": asked} | grammar, **listed),
        "forced call": calls_of(CHAT, forced, size + 8),
        "forced calls": calls_of(
            CHAT,
            forced
            | shown([{"name": "plan", "arguments": ARGUMENTS}] * 2)
            | {"parallel_tool_calls": True},
            2 * size + 24,
        ),
        "chosen call": calls_of(CHAT, habit()),
        "text, then a call": calls_of(CHAT, habit(content="I will look.")),
        "reasoning, then a call": calls_of(
            CHAT, habit(reasoning_content="I must look."), size + 30
        ),
        "parallel calls": calls_of(CHAT, habit(2), 2 * size + 40),
        "tagged call": replace(calls_of(CHAT, habit(), size + 30), model="tagged"),
        "Responses": calls_of(
            RESPONSES,
            {"input": asked, "tools": [{"type": "function"} | tool], "tool_choice": "required"}
            | {"parallel_tool_calls": False}
            | ends,
            size + 8,
        ),
        "Anthropic": calls_of(
            MESSAGES,
            {"messages": asked, "tools": [{"name": "plan", "input_schema": schema}]}
            | {"tool_choice": {"type": "tool", "name": "plan"}}
            | ends,
            size + 8,
        ),
        "Ollama": calls_of(OLLAMA, _for_ollama(habit())),
        "completions, schema": json_of(TEXT, {"prompt": "A trip, as JSON: "} | form | ends),
        "/completion, schema": json_of(
            NATIVE, {"prompt": "A trip: ", "json_schema": schema} | ends
        ),
        "/completion, grammar": Kind(NATIVE, {"prompt": "Digits: "} | grammar, **listed),
    }


def _for_ollama(body):
    call = {"function": {"name": "plan", "arguments": ARGUMENTS}}
    messages = [m | {"tool_calls": [call]} if "tool_calls" in m else m for m in body["messages"]]
    return {"messages": messages, "tools": body["tools"]}


def listen(api, kind, temperature, request_id):
    """The stream as its client heard it, and its record."""
    settings = {"temperature": temperature, "max_tokens": kind.limit}
    if kind.path == OLLAMA:
        settings = {"options": {"temperature": temperature, "num_predict": settings["max_tokens"]}}
    elif kind.path == RESPONSES:
        settings["max_output_tokens"] = settings.pop("max_tokens")
    body, heard = {"model": kind.model} | kind.body | settings, Heard()
    with api.open(kind.path, {"x-request-id": request_id}, **body) as response:
        assert response.status_code == 200, response.read()
        lines = response.iter_lines()
        for event in map(json.loads, lines) if kind.path == OLLAMA else events_in(lines):
            if event != "[DONE]":
                _hear(heard, event)
    return heard, api.record(response)


def _hear(heard, event):
    heard.error = heard.error or event.get("error")
    choice = (event.get("choices") or [{}])[0]
    delta = choice.get("delta") or event.get("message") or event
    heard.text += choice.get("text") or delta.get("content") or ""
    heard.reasoning += delta.get("reasoning_content", "")
    for call in delta.get("tool_calls", ()):
        arguments, index = call["function"].get("arguments", ""), call.get("index", len(heard.ids))
        heard.calls[index] += arguments if isinstance(arguments, str) else json.dumps(arguments)
        heard.ids += [call["id"]] if "id" in call else []
    match event:
        case {"type": "response.function_call_arguments.delta", "delta": text}:
            heard.calls[event["output_index"]] += text
        case {"delta": {"partial_json": text}}:
            heard.calls[event["index"]] += text
        case {"type": "response.output_item.added", "item": {"call_id": given}}:
            heard.ids.append(given)
        case {"content_block": {"id": given}}:
            heard.ids.append(given)
