"""/v1/chat/completions."""

from functools import partial

from serve_app.api.body import Json
from serve_app.api.generation.base import Generation
from serve_app.api.generation.chat import merge_chat
from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Parsed
from serve_app.api.protocols.openai.chat_tools import CallForms, with_functions
from serve_app.api.protocols.openai.chunks import ChunkRenderer, wants_usage
from serve_app.api.protocols.openai.custom_tools import InputReader, input_in
from serve_app.config.ingress import IngressConfig


def parse(fields: Fields, config: IngressConfig) -> Parsed:
    fields, forms = with_functions(fields, config.limits.max_inputs)
    renderer = partial(ChatRenderer, with_usage=wants_usage(fields), forms=forms)
    return Parsed(ChatRequest.parse(fields, config).prepare, renderer, fields.flag("stream"))


class ChatRenderer(ChunkRenderer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, generation: Generation, *, with_usage: bool, forms: CallForms) -> None:
        super().__init__(generation, with_usage=with_usage)
        self._forms = forms
        self._inputs: dict[tuple[int, int], InputReader] = {}
        """By choice and call."""

    def merge(self, events: list[Json]) -> list[Json]:
        choices = merge_chat(events)
        for choice in choices:
            choice["message"]["refusal"] = None
            if self._forms.legacy:
                _as_legacy(choice, choice["message"])
            for call in choice["message"].get("tool_calls", ()):
                if (name := call["function"]["name"]) in self._forms.custom:
                    text = input_in(call.pop("function")["arguments"])
                    call |= {"type": "custom", "custom": {"name": name, "input": text}}
        return choices

    def stream(self, events: list[Json]) -> bytes:
        if self._forms.legacy:
            for choice in events:
                _as_legacy(choice, choice["delta"])
        elif self._forms.custom:
            for choice in events:
                self._as_custom(choice)
        return super().stream(events)

    def _as_custom(self, choice: Json) -> None:
        for call in choice["delta"].get("tool_calls", ()):
            place, function = (choice["index"], call["index"]), call.get("function", {})
            if function.get("name") in self._forms.custom:
                self._inputs[place] = InputReader()
            if reader := self._inputs.get(place):
                # The SDK's type for a chunk allows no `type` but "function".
                call.pop("type", None)
                call["custom"] = call.pop("function", {})
                call["custom"]["input"] = reader.feed(function.pop("arguments", ""))
        if choice["finish_reason"]:
            for (index, number), reader in self._inputs.items():
                if index == choice["index"] and (text := reader.rest()):
                    late = {"index": number, "custom": {"input": text}}
                    choice["delta"].setdefault("tool_calls", []).append(late)


def _as_legacy(choice: Json, message: Json) -> None:
    """That form has room for one call, which is all that the engine was allowed."""
    if calls := message.pop("tool_calls", None):
        functions = [call.get("function", {}) for call in calls if not call.get("index")][:1]
        message["function_call"] = next(iter(functions), {})
    if choice["finish_reason"] == "tool_calls":
        choice["finish_reason"] = "function_call"
