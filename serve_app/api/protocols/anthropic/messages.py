"""Anthropic's /v1/messages and its token count, over the chat path."""

import secrets

import orjson

from serve_app.api.faults import anthropic_error
from serve_app.api.generation.chat import ChatGeneration, merge_chat
from serve_app.api.generation.failover import collect, follow
from serve_app.api.http.body import Json
from serve_app.api.job import Job, Order
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.sampling import MAX_STOPS
from serve_app.api.protocols.anthropic.messages_input import as_chat
from serve_app.api.protocols.openai import chat
from serve_app.api.route import Stream
from serve_app.api.sse import named_events
from serve_app.errors import BadRequest

_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


async def handle(job: Job, body: Json) -> Json | Stream:
    job.choose(body, "generate")
    fields = Fields(body)
    fields.need("max_tokens")
    stream = fields.flag("stream")
    stops = [stop for stop in fields.texts("stop_sequences", MAX_STOPS) if stop]
    make = await chat.prepare(job, as_chat(fields, job.config.limits.max_inputs), stops)
    if stream:
        events = _Events(generation := make())
        return Stream(
            follow(generation, events.encode, events.ending),
            lambda error: named_events([anthropic_error(error)]),
        )
    generation, pieces = await collect(make)
    (choice,) = merge_chat(pieces)
    content = _blocks(choice["message"])
    return _message(generation) | {"content": content} | _stop(generation, choice["finish_reason"])


async def count_tokens(job: Job, body: Json) -> Json:
    job.choose(body, "generate")
    generation = (await chat.prepare(job, as_chat(Fields(body), job.config.limits.max_inputs)))()
    while True:
        try:
            rendered = await job.fetch(Order("/apply-template", generation.order.body, 0))
            break
        except BadRequest as error:
            if not generation.repair(error):
                raise
    request = {"content": rendered["prompt"], "add_special": True, "parse_special": True}
    return {"input_tokens": len((await job.fetch(Order("/tokenize", request, 0)))["tokens"])}


class _Events:
    """Chat choices as Anthropic's events. One block is open at a time."""

    def __init__(self, generation: ChatGeneration) -> None:
        self._generation = generation
        self._index = -1
        self._open: str | int | None = None
        self._reason = "stop"

    def encode(self, choices: list[Json]) -> bytes:
        out: list[Json] = []
        for choice in choices:
            delta = choice["delta"]
            if "role" in delta:
                out.append({"type": "message_start", "message": _message(self._generation)})
            if text := delta.get("reasoning_content"):
                self._enter(out, "thinking", {"type": "thinking", "thinking": "", "signature": ""})
                self._add(out, {"type": "thinking_delta", "thinking": text})
            if text := delta.get("content"):
                self._enter(out, "text", {"type": "text", "text": ""})
                self._add(out, {"type": "text_delta", "text": text})
            for call in delta.get("tool_calls", ()):
                function = call.get("function", {})
                use = {"type": "tool_use", "id": call.get("id"), "name": function.get("name")}
                self._enter(out, call["index"], use | {"input": {}})
                if text := function.get("arguments"):
                    self._add(out, {"type": "input_json_delta", "partial_json": text})
            self._reason = choice.get("finish_reason") or self._reason
        return named_events(out)

    def ending(self) -> bytes:
        out: list[Json] = []
        self._leave(out)
        stop, usage = _stop(self._generation, self._reason), _usage(self._generation)
        out += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
        return named_events(out)

    def _enter(self, out: list[Json], name: str | int, block: Json) -> None:
        if self._open != name:
            self._leave(out)
            self._open, self._index = name, self._index + 1
            out.append(
                {"type": "content_block_start", "index": self._index, "content_block": block}
            )

    def _add(self, out: list[Json], delta: Json) -> None:
        out.append({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _leave(self, out: list[Json]) -> None:
        if self._open is not None:
            out.append({"type": "content_block_stop", "index": self._index})


def _message(generation: ChatGeneration) -> Json:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": generation.job.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(generation),
    }


def _blocks(message: Json) -> list[Json]:
    blocks = []
    if thinking := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": thinking, "signature": ""})
    if message["content"]:
        blocks.append({"type": "text", "text": message["content"]})
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], _object(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    return blocks


def _object(text: str) -> Json:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        # Cut off by the token limit, which the stop reason reports.
        return {}
    return value if isinstance(value, dict) else {}


def _stop(generation: ChatGeneration, reason: str) -> Json:
    found = generation.stops.found if generation.stops else None
    name = "stop_sequence" if found else _REASONS.get(reason, "end_turn")
    return {"stop_reason": name, "stop_sequence": found}


def _usage(generation: ChatGeneration) -> Json:
    usage = generation.usage()
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
    }
