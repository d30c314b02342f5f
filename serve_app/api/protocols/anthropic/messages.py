"""Anthropic's /v1/messages and its token count, over the chat path."""

import secrets

import orjson

from serve_app.api.body import Json
from serve_app.api.generation.base import Generation
from serve_app.api.generation.chat import merge_chat
from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.generation.prewarm import Prewarm
from serve_app.api.parsing import threads
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.sampling import MAX_STOPS
from serve_app.api.protocol import Parsed, Renderer
from serve_app.api.protocols.anthropic.messages_input import as_chat
from serve_app.api.request.stages import AdmittedRequest, ApiRequest
from serve_app.api.sse import named_events
from serve_app.config.ingress import IngressConfig
from serve_app.errors import DroverError

_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_TEXT = {"type": "text", "text": "", "citations": None}
_TOOL_USE = {"type": "tool_use", "input": {}, "caller": {"type": "direct"}}
_NO_DETAILS = dict.fromkeys(("stop_details", "container"))
_NOT_COUNTED = dict.fromkeys(
    ("cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier")
)
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def parse(fields: Fields, config: IngressConfig) -> Parsed:
    fields.need("max_tokens")
    stream, prewarm = fields.flag("stream"), fields.integer("max_tokens", -1) == 0
    stops = [stop for stop in fields.texts("stop_sequences", MAX_STOPS) if stop]
    if prewarm:
        fields = fields.derived(fields.values | {"max_tokens": 1})
    chat = ChatRequest.parse(as_chat(fields, config.limits.max_inputs), config, stops)

    async def prepare(request: AdmittedRequest) -> Generation:
        generation = await chat.prepare(request)
        return Prewarm.of(generation) if prewarm else generation

    return Parsed(prepare, MessageRenderer, stream)


async def count_tokens(request: ApiRequest, body: Json) -> Json:
    resolved, config = request.resolve(body, "generate"), request.config
    # Anthropic counts a request to compact like any other.
    fields = Fields(body | {"compaction": None}, ignored=request.ignored)
    chat = await threads.parsed(
        body, lambda: ChatRequest.parse(as_chat(fields, config.limits.max_inputs), config)
    )
    return {"input_tokens": await chat.count_tokens(await resolved.admit())}


def render_error(error: DroverError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind, message = _ERROR_TYPES.get(error.status, usual), error.message
    if error.code == "context_length_exceeded":
        # Anthropic's clients compact the conversation when they see these words.
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageRenderer(Renderer):
    """Chat choices as Anthropic's content blocks. In a stream, one block is open at a time."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._index = -1
        self._open: str | int | None = None
        self._reason = "stop"

    def reply(self, events: list[Json]) -> Json:
        (choice,) = merge_chat(events)
        stop = _stop(self._generation, choice["finish_reason"])
        return _message(self._generation) | {"content": _blocks(choice["message"])} | stop

    def stream(self, events: list[Json]) -> bytes:
        out: list[Json] = []
        for choice in events:
            delta = choice["delta"]
            if "role" in delta:
                out.append({"type": "message_start", "message": _message(self._generation)})
            if text := delta.get("reasoning_content"):
                self._enter(out, "thinking", {"type": "thinking", "thinking": "", "signature": ""})
                self._add(out, {"type": "thinking_delta", "thinking": text})
            if text := delta.get("content"):
                self._enter(out, "text", _TEXT)
                self._add(out, {"type": "text_delta", "text": text})
            for call in delta.get("tool_calls", ()):
                function = call.get("function", {})
                use = _TOOL_USE | {"id": call.get("id"), "name": function.get("name")}
                self._enter(out, call["index"], use)
                if text := function.get("arguments"):
                    self._add(out, {"type": "input_json_delta", "partial_json": text})
            self._reason = choice.get("finish_reason") or self._reason
        return named_events(out)

    def stream_end(self) -> bytes:
        out: list[Json] = []
        self._leave(out)
        stop, usage = _stop(self._generation, self._reason), _usage(self._generation)
        out += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
        return named_events(out)

    def stream_error(self, error: DroverError) -> bytes:
        return named_events([render_error(error)])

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


def _message(generation: Generation) -> Json:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": generation.request.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(generation),
        **_NO_DETAILS,
    }


def _blocks(message: Json) -> list[Json]:
    blocks = []
    if thinking := message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": thinking, "signature": ""})
    if message["content"]:
        blocks.append(_TEXT | {"text": message["content"]})
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], _object(call["function"]["arguments"])
        blocks.append(_TOOL_USE | {"id": call["id"], "name": name, "input": arguments})
    return blocks


def _object(text: str) -> Json:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        # Cut off by the token limit, which the stop reason reports.
        return {}
    return value if isinstance(value, dict) else {}


def _stop(generation: Generation, reason: str) -> Json:
    found = generation.stop_found
    name = "stop_sequence" if found else _REASONS.get(reason, "end_turn")
    return {"stop_reason": name, "stop_sequence": found} | _NO_DETAILS


def _usage(generation: Generation) -> Json:
    usage = generation.usage()
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage["completion_tokens"],
        **_NOT_COUNTED,
    }
