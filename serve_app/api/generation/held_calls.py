"""Holds back calls whose strict rules an engine can't enforce, and has a bad one written again.

The engine alone makes the grammar of calls that the model chooses. That of a required call is made
from Drover's rewritten schema, and enforces every rule.
"""

import json
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from serve_app.api.body import Json
from serve_app.api.generation.base import Generation
from serve_app.api.generation.chat import ChatGeneration
from serve_app.api.generation.filters import CallReader
from serve_app.api.generation.strict import Checker, StrictSchemas
from serve_app.api.parsing.constraints import constrained_chat
from serve_app.api.parsing.conversation import is_prefilled
from serve_app.api.parsing.tools import HeldTool
from serve_app.api.request.engine_errors import ContextExceeded

Collect = Callable[[Generation], Awaitable[tuple[Generation, list[Json]]]]
"""Runs a generation to its end, through any failover."""

# The first call got past the stop strings, which could cut this one's other form.
_NOT_AGAIN = ("n", "stop", "parallel_tool_calls")


@dataclass(slots=True)
class _Call:
    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""
    problem: str | None = None
    """None until it has been checked, and then empty if it may be sent."""


class HeldCalls:
    """Stands between a chat's events and its renderer."""

    def __init__(self, generation: ChatGeneration, tools: Mapping[str, HeldTool]) -> None:
        self._generation, self._tools = generation, tools
        self._choices = [_Choice(index, tools) for index in range(generation.choices)]

    @classmethod
    def of(cls, generation: Generation) -> Self | None:
        if isinstance(generation, ChatGeneration) and generation.strict and generation.strict.held:
            return cls(generation, generation.strict.held)
        return None

    def feed(self, events: list[Json]) -> list[Json]:
        """Those that may be sent now."""
        return [ready for event in events for ready in self._choices[event["index"]].feed(event)]

    async def rest(self, collect: Collect) -> list[Json]:
        """The other events. The reply must have ended, since it may have had the only slot."""
        events: list[Json] = []
        for choice in self._choices:
            while call := choice.blocking():
                events += choice.replace(call, await self._written_again(choice, call, collect))
        return events

    async def _written_again(self, choice: "_Choice", call: _Call, collect: Collect) -> list[Json]:
        """The events of a required call. There are none if it has no room."""
        first, tool = self._generation, self._tools[call.name]
        body = {name: value for name, value in first.call.body.items() if name not in _NOT_AGAIN}
        if "max_tokens" in body:
            body["max_tokens"] -= first.tokens_of(choice.index)
            if body["max_tokens"] <= 0:
                return []
        body["messages"] = _with_correction(body["messages"], choice, call)
        body |= {"tool_choice": "none", "thinking_budget_tokens": 0}
        # A record of its own keeps the second prompt out of the request's usage.
        record = replace(first.request.record, generated_tokens=0, queued_s=0.0)
        second = replace(
            first,
            request=replace(first.request, record=record),
            call=replace(first.call, body=constrained_chat(body, tool.constraint), slots=1),
            call_reader=CallReader,
            stops=(),
            strict=StrictSchemas(None, {call.name: tool.document}),
        )
        first.request.retries.renew()
        try:
            return (await collect(second))[1]
        except ContextExceeded:
            return []
        finally:
            first.rewritten[choice.index] += record.generated_tokens
            first.request.record.queued_s += record.queued_s


class _Choice:
    """Protocols send one call after another, so what follows a held call waits with it."""

    def __init__(self, index: int, tools: Mapping[str, HeldTool]) -> None:
        self.index, self._tools = index, tools
        self.texts: defaultdict[str, str] = defaultdict(str)
        self._calls: dict[int, _Call] = {}
        self._waiting: deque[tuple[_Call | None, Json]] = deque()
        """Events in order. Those with a held call's arguments have that call beside them."""
        self._reason: str | None = None
        self._checker = Checker()

    def feed(self, event: Json) -> list[Json]:
        self._reason = event["finish_reason"] or self._reason
        for name in event["delta"].keys() & {"content", "reasoning_content"}:
            self.texts[name] += event["delta"][name]
        self._waiting.extend(self._parts(event))
        return self._ready()

    def blocking(self) -> _Call | None:
        return self._waiting[0][0] if self._waiting else None

    def replace(self, call: _Call, events: list[Json]) -> list[Json]:
        """Gives the call the arguments in these events, and returns what may then be sent."""
        written = [
            event | self._arguments(call, piece["function"]["arguments"])
            for event in events
            for piece in event["delta"].get("tool_calls", ())
        ]
        if not events or events[-1]["finish_reason"] != "tool_calls":
            # As in any reply that runs out of tokens, nothing follows the cut.
            self._waiting.clear()
            return [*written, {"index": self.index, "delta": {}, "finish_reason": "length"}]
        self._waiting = deque(pair for pair in self._waiting if pair[0] is not call)
        return written + self._ready()

    def _parts(self, event: Json) -> Iterator[tuple[_Call | None, Json]]:
        texts = dict(event["delta"])
        pieces = texts.pop("tool_calls", ())
        if texts or not pieces:
            yield None, event | {"delta": texts}
            event = self._event({})
        for piece in pieces:
            call = self._calls.setdefault(piece["index"], _Call(piece["index"]))
            function = piece.get("function", {})
            arguments = function.get("arguments") or ""
            call.id = call.id or piece.get("id", "")
            call.name += function.get("name") or ""
            if call.name not in self._tools:
                yield None, event | self._event(piece)
            else:
                call.arguments += arguments
                if function.get("name"):
                    yield None, self._event(piece | {"function": function | {"arguments": ""}})
                yield call, event | self._arguments(call, arguments)
            # Only one part has the event's scores.
            event = self._event({})

    def _ready(self) -> list[Json]:
        events = []
        while self._waiting and not ((call := self.blocking()) and not self._passes(call)):
            events.append(self._waiting.popleft()[1])
        return events

    def _passes(self, call: _Call) -> bool:
        is_last = call.index == max(self._calls)
        if is_last and not self._reason:
            return False
        if is_last and self._reason != "tool_calls" and not _is_whole(call.arguments):
            return True  # The finish reason says that it was cut short.
        if call.problem is None:
            document = self._tools[call.name].document
            call.problem = self._checker.problem(document, call.arguments or "{}")
        return not call.problem

    def _arguments(self, call: _Call, text: str) -> Json:
        return self._event({"index": call.index, "function": {"arguments": text}})

    def _event(self, piece: Json) -> Json:
        return {"index": self.index, "delta": {"tool_calls": [piece]}, "finish_reason": None}


def _with_correction(messages: list[Json], choice: _Choice, call: _Call) -> list[Json]:
    """The model sees its call and the fault. Otherwise it might make some other call instead."""
    reply: Json = {"role": "assistant", "content": ""}
    if is_prefilled(messages):
        messages, reply = messages[:-1], dict(messages[-1])
    for name, text in choice.texts.items():
        reply[name] = (reply.get(name) or "") + text
    # The engine refuses a conversation with arguments that it can't parse.
    given = json.loads(call.arguments, strict=False) if _is_whole(call.arguments) else {}
    function = {"name": call.name, "arguments": json.dumps(given, ensure_ascii=False)}
    reply["tool_calls"] = [{"id": call.id, "type": "function", "function": function}]
    fault = f"Not run: {call.problem}. Make this call again with valid arguments."
    return [*messages, reply, {"role": "tool", "tool_call_id": call.id, "content": fault}]


def _is_whole(arguments: str) -> bool:
    try:
        json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
