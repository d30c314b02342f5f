"""/api/chat."""

import orjson

from serve_app.api.body import Json
from serve_app.api.generation.base import Generation
from serve_app.api.generation.chat import merge_chat
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Parsed
from serve_app.api.protocols.ollama.options import SHARED, parsed_chat, with_images
from serve_app.api.protocols.ollama.renderer import LineRenderer, joined
from serve_app.config.ingress import IngressConfig

NO_TEXT = {"message": {"role": "assistant", "content": ""}}


def parse(fields: Fields, config: IngressConfig) -> Parsed:
    fields.ignore_all_but(*SHARED, "messages", "tools", "truncate")
    messages = _messages(fields, config.limits.max_inputs)
    given = {"messages": messages, "tools": fields.get("tools")}
    return parsed_chat(fields, given, config, ChatLines)


def _messages(fields: Fields, most: int) -> list[Json]:
    """Templates pair calls and results by id, which most of Ollama's clients leave out."""
    messages, made = [], 0
    open_calls: dict[str, str] = {}
    for item in fields.children("messages", most):
        role = item.text("role", None).lower()
        calls: list[Json] = []
        message: Json = {"role": role, "content": with_images(item, item.text("content"), most)}
        for call in item.children("tool_calls", most):
            # Some templates take only ids of nine letters and digits.
            call_id, function = call.text("id") or f"call{made:05}", call.child("function")
            calls.append({"id": call_id, "function": function.values})
            made += 1
        if role == "assistant":
            message |= {"tool_calls": calls, "reasoning_content": item.text("thinking")}
            open_calls = {call["id"]: call["function"].get("name") for call in calls}
        elif role == "tool":
            name = item.text("tool_name")
            fitting = (key for key, called in open_calls.items() if name in (called, ""))
            call_id = item.text("tool_call_id") or next(fitting, "")
            message |= {"tool_call_id": call_id, "name": open_calls.pop(call_id, name)}
        messages.append(message)
    return messages


class ChatLines(LineRenderer):
    """Calls come whole, so they wait for the end of the reply."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._calling: list[Json] = []

    def said(self, events: list[Json]) -> Json:
        message: Json = {"role": "assistant", "content": joined(events, "content")}
        if thinking := joined(events, "reasoning_content"):
            message["thinking"] = thinking
        self._calling += [event for event in events if "tool_calls" in event["delta"]]
        if self._calling and events and events[-1]["finish_reason"] and (calls := self._calls()):
            message["tool_calls"] = calls
        return {"message": message}

    def has_output(self, line: Json) -> bool:
        return bool(line["message"] != NO_TEXT["message"])

    def _calls(self) -> list[Json]:
        (choice,), calls = merge_chat(self._calling), []
        for index, call in enumerate(choice["message"]["tool_calls"]):
            try:
                arguments = orjson.loads(call["function"]["arguments"])
            except orjson.JSONDecodeError:
                continue  # It was cut short, and must not be run.
            function = {"index": index, "name": call["function"]["name"], "arguments": arguments}
            calls.append({"id": call["id"], "function": function})
        return calls
