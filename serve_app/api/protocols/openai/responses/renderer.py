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
from serve_app.api.protocols.openai.responses.events import Events
from serve_app.api.protocols.openai.responses.steering import Steering
from serve_app.api.protocols.openai.responses.tools import Tools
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
        self, generation: Generation, settings: Json, tools: Tools, steering: Steering | None
    ) -> None:
        """`steering` is given on a WebSocket."""
        self._generation, self._tools, facts = generation, tools, generation.request.facts
        self._events = steering.events if steering else Events()
        if steering:
            self.keep_alive = b""
        # A call that the client demands is always made, and then the steers wait for its result.
        self._steering = None if _demands_a_call(settings["tool_choice"]) else steering
        self.steered = False
        """Whether it has stopped early for a steer, and so takes no more events."""
        self._base = new_response(generation.request.name, settings) | {
            "temperature": generation.call.body.get("temperature", facts.temperature),
            "top_p": generation.call.body.get("top_p", facts.top_p),
        }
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
        return self._events.flush()

    def ended(self, response: Json) -> bytes:
        """The end of the stream, for what `finish` gave."""
        # Not for a token limit: after `response.incomplete`, the SDK's stream helper has no reply.
        kind = "response.incomplete" if self.steered else "response.completed"
        self._events.emit(kind, {"response": response})
        return self._events.flush()

    def stream_error(self, error: DroverError) -> bytes:
        self._events.emit("error", error_event(error))
        return self._events.flush()

    def finish(self) -> Json:
        cut = self._reason == "length" and not isinstance(self._generation, Prewarm)
        why = "steered" if self.steered else "max_output_tokens" if cut else None
        status = "incomplete" if why else "completed"
        stopped_in_call = self._reason == "stop" and isinstance(self._name, int)
        self._leave("incomplete" if stopped_in_call else status)
        usage = self._generation.usage()
        return self._base | {
            "status": status,
            "completed_at": None if why else int(time.time()),
            "output": self._output,
            "incomplete_details": {"reason": why} if why else None,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage["total_tokens"],
            },
        }

    def _add(self, choices: list[Json]) -> None:
        for choice in choices:
            delta = choice["delta"]
            if "role" in delta:
                self._events.begin(self._base)
            if text := delta.get("reasoning_content"):
                self._write("reasoning", {}, text, [])
            if text := delta.get("content"):
                self._write("text", {}, text, (choice.get("logprobs") or {}).get("content", []))
            for call in delta.get("tool_calls", ()):
                self._write(call["index"], call, call.get("function", {}).get("arguments"), [])
            self._reason = choice.get("finish_reason") or self._reason

    def _write(self, name: str | int, call: Json, text: str | None, scores: list[Json]) -> None:
        if name != self._name and not self.steered:
            self._leave("completed")
            self.steered = self._gives_way()
            if not self.steered:
                self._enter(name, call)
        if self._item and text:
            self._item.write(text, scores)

    def _gives_way(self) -> bool:
        """A steer ends a response between two items, unless the client has a call to answer."""
        if not (self._steering and self._steering.waiting and self._output):
            return False
        return not any("call_id" in item for item in self._output)

    def _enter(self, name: str | int, call: Json) -> None:
        self._name, index, emit = name, len(self._output), self._events.emit
        if isinstance(name, int):
            tool = self._tools.called(call.get("function", {}).get("name", ""))
            self._item = output.CALLS[tool.kind](emit, index, tool, call.get("id", ""))
        else:
            self._item = (output.Message if name == "text" else output.Reasoning)(emit, index)

    def _leave(self, status: str) -> None:
        if self._item:
            self._output.append(self._item.close(status))
        self._item = None


def _demands_a_call(choice: Json | str) -> bool:
    return (choice if isinstance(choice, str) else choice.get("mode", "required")) == "required"


class CompactionRenderer(ResponseRenderer):
    """Its whole output is one item, which holds the model's summary."""

    def __init__(self, messages: list[Json], generation: Generation, *more: Any) -> None:
        super().__init__(generation, *more)
        self._messages = messages
        self._summary: list[str] = []

    def finish(self) -> Json:
        context = self._generation.request.facts.context
        content = compaction.packed("".join(self._summary), self._messages, context)
        self._item = output.Compaction(self._events.emit, 0, content)
        return super().finish()

    def _add(self, choices: list[Json]) -> None:
        self._summary += [choice["delta"].get("content", "") for choice in choices]
        super()._add([choice for choice in choices if "role" in choice["delta"]])
