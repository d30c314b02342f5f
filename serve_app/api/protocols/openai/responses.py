"""/v1/responses, with no stored state, over the chat path."""

import secrets
import time
from functools import partial

from serve_app.api.access.catalog import Catalog
from serve_app.api.body import Json
from serve_app.api.error_replies import error_body
from serve_app.api.generation.base import Generation
from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Parsed, Renderer
from serve_app.api.protocols.openai.responses_input import STATELESS, as_chat, function_tools
from serve_app.api.sse import named_events
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest, DroverError

_REPEATED = ("instructions", "temperature", "top_p", "max_output_tokens", "text", "reasoning")
_EVENTS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
}


def parse(fields: Fields, config: IngressConfig) -> Parsed:
    stream, most = fields.flag("stream"), config.limits.max_inputs
    settings = {name: fields.get(name) for name in _REPEATED} | {
        "tools": function_tools(fields, most),
        "tool_choice": fields.get("tool_choice") or "auto",
        "parallel_tool_calls": fields.flag("parallel_tool_calls", True),
        "metadata": fields.child("metadata").values,
    }
    chat = ChatRequest.parse(Fields(as_chat(fields, most)), config)
    return Parsed(chat.prepare, partial(ResponseRenderer, settings=settings), stream)


def stored(catalog: Catalog, rest: str) -> Json:
    raise BadRequest(f"Only POST /v1/responses is served: {STATELESS}.", code="not_stored")


class ResponseRenderer(Renderer):
    """A response that grows from chat choices, and the stream events that describe each step."""

    def __init__(self, generation: Generation, settings: Json) -> None:
        self._generation = generation
        self._base: Json = settings | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.request.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "store": False,
            "truncation": "disabled",
        }
        self._events: list[Json] = []
        self._sequence = 0
        self._output: list[Json] = []
        self._reason = "stop"
        # The output item that is being written, and what it holds so far.
        self._name: str | int | None = None
        self._item: Json = {}
        self._position: Json = {}
        self._text: list[str] = []
        self._scores: list[Json] = []

    def reply(self, events: list[Json]) -> Json:
        self._add(events)
        return self._finish()

    def stream(self, events: list[Json]) -> bytes:
        self._add(events)
        return self._flush()

    def stream_end(self) -> bytes:
        self._finish()
        return self._flush()

    def stream_error(self, error: DroverError) -> bytes:
        # The SDK's types want the flat fields, and it raises only on seeing `error`.
        flat = {"code": error.code, "message": error.message, "param": error.param}
        self._emit("error", flat | error_body(error))
        return self._flush()

    def _add(self, choices: list[Json]) -> None:
        for choice in choices:
            delta = choice["delta"]
            if "role" in delta:
                self._emit("response.created", {"response": self._base})
                self._emit("response.in_progress", {"response": self._base})
            if text := delta.get("reasoning_content"):
                self._enter("reasoning", "rs", {"type": "reasoning", "summary": [], "content": []})
                self._write(text, {})
            if text := delta.get("content"):
                self._enter("text", "msg", {"type": "message", "role": "assistant", "content": []})
                scores = (choice.get("logprobs") or {}).get("content", [])
                self._scores += scores
                self._write(text, {"logprobs": scores})
            for call in delta.get("tool_calls", ()):
                function = call.get("function", {})
                names = {"call_id": call.get("id"), "name": function.get("name")}
                self._enter(call["index"], "fc", {"type": "function_call", "arguments": ""} | names)
                if text := function.get("arguments"):
                    self._write(text, {})
            self._reason = choice.get("finish_reason") or self._reason

    def _finish(self) -> Json:
        cut = self._reason == "length"
        status = "incomplete" if cut else "completed"
        stopped_in_call = self._reason == "stop" and self._item.get("type") == "function_call"
        self._leave("incomplete" if stopped_in_call else status)
        usage = self._generation.usage()
        response = self._base | {
            "status": status,
            "output": self._output,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage["total_tokens"],
            },
        }
        # Never `response.incomplete`: after that, the SDK's stream helper gives no reply at all.
        self._emit("response.completed", {"response": response})
        return response

    def _emit(self, kind: str, fields: Json) -> None:
        self._events.append({"type": kind, "sequence_number": self._sequence, **fields})
        self._sequence += 1

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return named_events(events)

    def _enter(self, name: str | int, prefix: str, item: Json) -> None:
        if name == self._name:
            return
        self._leave("completed")
        self._name, self._text, self._scores = name, [], []
        self._item = item | {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress"}
        index = {"output_index": len(self._output)}
        self._position = index | {"item_id": self._item["id"]}
        self._emit("response.output_item.added", index | {"item": self._item})
        if "content" in item:
            self._position["content_index"] = 0
            self._emit("response.content_part.added", self._position | {"part": self._part("")})

    def _write(self, text: str, more: Json) -> None:
        self._text.append(text)
        self._emit(
            f"{_EVENTS[self._item['type']]}.delta", {**self._position, "delta": text, **more}
        )

    def _leave(self, status: str) -> None:
        if self._name is None:
            return
        text, kind = "".join(self._text), self._item["type"]
        item = self._item | {"status": status}
        if kind == "function_call":
            item["arguments"] = text
            done = {"arguments": text, "name": item["name"]}
            self._emit(f"{_EVENTS[kind]}.done", self._position | done)
        else:
            item["content"] = [part := self._part(text)]
            scores = {"logprobs": self._scores} if kind == "message" else {}
            self._emit(f"{_EVENTS[kind]}.done", self._position | {"text": text} | scores)
            self._emit("response.content_part.done", self._position | {"part": part})
        self._emit("response.output_item.done", {"output_index": len(self._output), "item": item})
        self._output.append(item)

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": [*self._scores]}
