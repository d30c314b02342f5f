"""A response that grows from chat choices, and the stream events that describe each step."""

import secrets
import time
from typing import Any

from serve_app.api.body import Json
from serve_app.api.error_replies import error_body
from serve_app.api.generation.base import Generation
from serve_app.api.generation.prewarm import Prewarm
from serve_app.api.protocol import Renderer
from serve_app.api.protocols.openai.responses import compaction, output
from serve_app.api.protocols.openai.responses.tools import Tools
from serve_app.api.sse import named_events
from serve_app.errors import DroverError

_ALWAYS: Json = {
    "object": "response",
    "status": "in_progress",
    "output": [],
    "store": False,
    "background": False,
    "service_tier": "default",
    **dict.fromkeys(("error", "incomplete_details", "completed_at", "usage", "max_tool_calls")),
    **dict.fromkeys(("previous_response_id", "safety_identifier")),
}


def new_response(model: str, settings: Json) -> Json:
    made = {"id": f"resp_{secrets.token_hex(12)}", "created_at": int(time.time()), "model": model}
    return _ALWAYS | made | settings


def error_event(error: DroverError) -> Json:
    # The SDK's types want the flat fields, and it raises only on seeing `error`.
    flat = {"code": error.code, "message": error.message, "param": error.param}
    return flat | error_body(error) | {"status": error.status}


class ResponseRenderer(Renderer):
    def __init__(
        self, generation: Generation, settings: Json, tools: Tools, lane: Json | None
    ) -> None:
        """`lane` is given on a WebSocket, and goes into every event."""
        self._generation, self._tools, facts = generation, tools, generation.request.facts
        self._lane = lane or {}
        if lane is not None:
            self.keep_alive = b""
        self._base = new_response(generation.request.name, settings) | {
            "temperature": generation.call.body.get("temperature", facts.temperature),
            "top_p": generation.call.body.get("top_p", facts.top_p),
        }
        self._events: list[Json] = []
        self._sequence = 0
        self._output: list[Json] = []
        self._reason = "stop"
        # The output item that is being written: "reasoning", "text" or a call's number.
        self._name: str | int | None = None
        self._item: output.Item | None = None

    def reply(self, events: list[Json]) -> Json:
        self._add(events)
        return self.finish()

    def stream(self, events: list[Json]) -> bytes:
        self._add(events)
        return self._flush()

    def completed(self, response: Json) -> bytes:
        """The end of the stream, for what `finish` gave."""
        # Never `response.incomplete`: after that, the SDK's stream helper gives no reply at all.
        self.emit("response.completed", {"response": response})
        return self._flush()

    def stream_error(self, error: DroverError) -> bytes:
        self.emit("error", error_event(error))
        return self._flush()

    def finish(self) -> Json:
        cut = self._reason == "length" and not isinstance(self._generation, Prewarm)
        status = "incomplete" if cut else "completed"
        stopped_in_call = self._reason == "stop" and isinstance(self._name, int)
        self._leave("incomplete" if stopped_in_call else status)
        usage = self._generation.usage()
        return self._base | {
            "status": status,
            "completed_at": None if cut else int(time.time()),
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

    def emit(self, kind: str, fields: Json) -> None:
        self._events.append({"type": kind, "sequence_number": self._sequence} | fields | self._lane)
        self._sequence += 1

    def _add(self, choices: list[Json]) -> None:
        for choice in choices:
            delta = choice["delta"]
            if "role" in delta:
                self.emit("response.created", {"response": self._base})
                self.emit("response.in_progress", {"response": self._base})
            if text := delta.get("reasoning_content"):
                self._enter("reasoning", {}).write(text, [])
            if text := delta.get("content"):
                scores = (choice.get("logprobs") or {}).get("content", [])
                self._enter("text", {}).write(text, scores)
            for call in delta.get("tool_calls", ()):
                item = self._enter(call["index"], call)
                if text := call.get("function", {}).get("arguments"):
                    item.write(text, [])
            self._reason = choice.get("finish_reason") or self._reason

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return named_events(events)

    def _enter(self, name: str | int, call: Json) -> output.Item:
        if self._item and name == self._name:
            return self._item
        self._leave("completed")
        self._name, index = name, len(self._output)
        if isinstance(name, int):
            tool = self._tools.called(call.get("function", {}).get("name", ""))
            self._item = output.CALLS[tool.kind](self.emit, index, tool, call.get("id", ""))
        else:
            self._item = (output.Message if name == "text" else output.Reasoning)(self.emit, index)
        return self._item

    def _leave(self, status: str) -> None:
        if self._item:
            self._output.append(self._item.close(status))


class CompactionRenderer(ResponseRenderer):
    """Its whole output is one item, which holds the model's summary."""

    def __init__(self, messages: list[Json], generation: Generation, *more: Any) -> None:
        super().__init__(generation, *more)
        self._messages = messages
        self._summary: list[str] = []

    def finish(self) -> Json:
        context = self._generation.request.facts.context
        content = compaction.packed("".join(self._summary), self._messages, context)
        self._item = output.Compaction(self.emit, 0, content)
        return super().finish()

    def _add(self, choices: list[Json]) -> None:
        self._summary += [choice["delta"].get("content", "") for choice in choices]
        super()._add([choice for choice in choices if "role" in choice["delta"]])
