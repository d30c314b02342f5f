"""The kinds of item in a response's `output`. Each announces its own start, text and end."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable

import orjson

from serve_app.api.body import Json
from serve_app.api.protocols.openai.custom_tools import InputReader
from serve_app.api.protocols.openai.responses.tools import SEARCH, Tool

Emit = Callable[[str, Json], None]


class Item(ABC):
    prefix: str
    events: str
    """What the names of the events for its text begin with."""

    def __init__(self, emit: Emit, index: int, empty: Json) -> None:
        self._emit, self._index = emit, {"output_index": index}
        self._item = empty | {"id": f"{self.prefix}_{secrets.token_hex(12)}"}
        self._position: Json = self._index | {"item_id": self._item["id"]}
        self._text: list[str] = []
        started = self._item | {"status": "in_progress"}
        emit("response.output_item.added", self._index | {"item": started})

    def write(self, text: str, scores: list[Json]) -> None:
        self._delta(text, {})

    def close(self, status: str) -> Json:
        item = self._item | self._finished() | {"status": status}
        self._emit("response.output_item.done", self._index | {"item": item})
        return item

    @abstractmethod
    def _finished(self) -> Json:
        """Announces the whole text, and returns the item's fields that hold it."""

    def _delta(self, text: str, more: Json) -> None:
        self._text.append(text)
        self._emit(f"{self.events}.delta", {**self._position, "delta": text, **more})

    def _done(self, name: str, more: Json) -> Json:
        whole = {name: "".join(self._text)}
        self._emit(f"{self.events}.done", self._position | whole | more)
        return whole


class _WithPart(Item):
    def __init__(self, emit: Emit, index: int, empty: Json, part: Json) -> None:
        super().__init__(emit, index, empty | {"content": []})
        self._part = part
        self._position["content_index"] = 0
        emit("response.content_part.added", self._position | {"part": part | {"text": ""}})

    def _content(self, more: Json) -> Json:
        part = self._part | self._done("text", more) | more
        self._emit("response.content_part.done", self._position | {"part": part})
        return {"content": [part]}


class Reasoning(_WithPart):
    prefix, events = "rs", "response.reasoning_text"

    def __init__(self, emit: Emit, index: int) -> None:
        super().__init__(
            emit, index, {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}
        )

    def _finished(self) -> Json:
        return self._content({})


class Message(_WithPart):
    prefix, events = "msg", "response.output_text"

    def __init__(self, emit: Emit, index: int) -> None:
        part = {"type": "output_text", "annotations": [], "logprobs": []}
        super().__init__(emit, index, {"type": "message", "role": "assistant"}, part)
        self._scores: list[Json] = []

    def write(self, text: str, scores: list[Json]) -> None:
        self._scores += scores
        self._delta(text, {"logprobs": scores})

    def _finished(self) -> Json:
        return self._content({"logprobs": self._scores})


class FunctionCall(Item):
    prefix, events = "fc", "response.function_call_arguments"

    def __init__(self, emit: Emit, index: int, tool: Tool, call_id: str) -> None:
        empty = {"type": "function_call", "arguments": ""}
        super().__init__(emit, index, empty | _names(tool, call_id))

    def _finished(self) -> Json:
        return self._done("arguments", {"name": self._item["name"]})


class CustomCall(Item):
    prefix, events = "ctc", "response.custom_tool_call_input"

    def __init__(self, emit: Emit, index: int, tool: Tool, call_id: str) -> None:
        empty = {"type": "custom_tool_call", "input": ""}
        super().__init__(emit, index, empty | _names(tool, call_id))
        self._reader = InputReader()

    def write(self, text: str, scores: list[Json]) -> None:
        if text := self._reader.feed(text):
            self._delta(text, {})

    def _finished(self) -> Json:
        if text := self._reader.rest():
            self._delta(text, {})
        return self._done("input", {})


class SearchCall(Item):
    """Its arguments are an object, so they come only at its end."""

    prefix = "tsc"

    def __init__(self, emit: Emit, index: int, tool: Tool, call_id: str) -> None:
        empty = {"type": "tool_search_call", "execution": "client", "arguments": {}}
        super().__init__(emit, index, empty | {"call_id": call_id})

    def write(self, text: str, scores: list[Json]) -> None:
        self._text.append(text)

    def _finished(self) -> Json:
        try:
            return {"arguments": orjson.loads("".join(self._text))}
        except orjson.JSONDecodeError:
            return {}  # Cut short, which its status reports.


class Compaction(Item):
    prefix = "cmp"

    def __init__(self, emit: Emit, index: int, content: str) -> None:
        super().__init__(emit, index, {"type": "compaction", "encrypted_content": content})

    def _finished(self) -> Json:
        return {}


CALLS: dict[str, Callable[[Emit, int, Tool, str], Item]] = {
    "function": FunctionCall,
    "custom": CustomCall,
    SEARCH: SearchCall,
}


def _names(tool: Tool, call_id: str) -> Json:
    names = {"call_id": call_id, "name": tool.name}
    return names | {"namespace": tool.namespace} if tool.namespace else names
