"""A chat reply as OpenAI's chunks, without the fields that they all share."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from serve_app.api.body import Json
from serve_app.api.generation import logprobs
from serve_app.api.generation.base import Generation, by_index
from serve_app.api.generation.filters import CallReader, StopReader
from serve_app.api.generation.sent import Sent, SentCall
from serve_app.api.generation.strict import StrictSchemas
from serve_app.api.parsing.conversation import (
    is_prefilled,
    text_size,
    without_late_system,
    without_oldest_turns,
)
from serve_app.api.request.engine_errors import TEMPLATE_REFUSED, ContextExceeded, UnparsedOutput
from serve_app.api.request.retry import retried
from serve_app.api.request.stages import EngineRequest
from serve_app.errors import BadRequest, DroverError, EngineLost

_PROMPT_SHARE = 0.75
"""Of the context, for a prompt that had to be shortened. The rest is for the reply."""


@dataclass(eq=False)
class ChatGeneration(Generation):
    """Its events are single choices: `index`, `delta`, `finish_reason`, perhaps `logprobs`."""

    top_logprobs: int | None
    call_reader: Callable[[], CallReader] | None
    """Set where a schema forces tool calls, which the engine then sends as plain text."""
    stops: Sequence[str]
    strict: StrictSchemas | None
    drops_history: bool
    """Whether the oldest turns give way when the prompt is too long."""

    def __post_init__(self) -> None:
        super().__post_init__()
        reader, self.watches_stops = self.call_reader, bool(self.stops)
        self._stop_reader = StopReader(self.stops) if self.stops else None
        self._readers = [reader() for _ in range(self.choices)] if reader else None
        self._plain = self.top_logprobs is None and not (reader or self.stops or self.strict)
        self._deltas: defaultdict[int, list[Json]] = defaultdict(list)
        self._begun: set[int] = set()
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calling = False
        self._arguments: dict[tuple[int, int], list[str]] = {}
        self._openings: dict[int, tuple[str, str]] = {}
        """The id and the name of each call that the engine parsed."""
        self._last_finished = 0
        self._tokens: dict[int, int] = {}

    def feed(self, event: Json, out: list[Json]) -> None:
        for choice in event.get("choices") or ():
            delta = choice.get("delta")
            if (
                self._plain
                and delta
                and len(delta) == 1
                and (text := delta.get("content"))
                and self._content
                and choice["index"] in self._begun
                and not choice.get("finish_reason")
            ):
                # Nearly every event is one more piece of text.
                self._content.append(text)
                self.advance(event)
                out.append(choice)
            else:
                self._choice(event, choice, out)
        if usage := event.get("usage"):
            self.report(event, usage)
            # A choice's usage follows its finish reason, and does not say whose it is.
            self._tokens[self._last_finished] = usage.get("completion_tokens", 0)

    def tokens_of(self, choice: int) -> int:
        """What a finished choice has used of `max_tokens`."""
        return self._earlier + self._tokens.get(choice, self.sent) + self.rewritten[choice]

    def finish(self, out: list[Json]) -> None:
        self._choice({}, {"index": 0, "finish_reason": "length"}, out)

    def insert(self, text: str, out: list[Json]) -> None:
        field = "reasoning_content" if self._reasoning and not self._content else "content"
        self._choice({}, {"index": 0, "delta": {field: text}}, out)

    def text(self) -> str:
        return "".join(self._reasoning + self._content)

    def said(self) -> Sent:
        calls = [
            SentCall(*opening, "".join(self._arguments[0, index]))
            for index, opening in self._openings.items()
        ]
        return Sent("".join(self._content), "".join(self._reasoning), calls)

    def continued(self) -> Json:
        messages = list(self.call.body["messages"])
        prefilled = is_prefilled(messages)
        reply = dict(messages.pop()) if prefilled else {"role": "assistant", "content": ""}
        reply["content"] += "".join(self._content)
        if self._reasoning:
            earlier = reply.get("reasoning_content", "")
            reply["reasoning_content"] = earlier + "".join(self._reasoning)
        return {
            "messages": [*messages, reply],
            "continue_final_message": True,
            "add_generation_prompt": False,
            "echo": False,
        }

    def repair(self, error: DroverError) -> None:
        messages = self.call.body["messages"]
        if isinstance(error, UnparsedOutput) and is_prefilled(messages):
            raise BadRequest(
                "The engine can't read the final assistant message and its continuation as a "
                "reply. If that message begins a tool call, it must name one of 'tools', in the "
                "template's own form.",
                param="messages",
            )
        changed = messages
        if error.code == TEMPLATE_REFUSED:
            changed = without_late_system(messages)
        elif isinstance(error, ContextExceeded) and self.drops_history:
            size = sum(map(text_size, messages)) + len(json.dumps(self.call.body.get("tools")))
            changed = without_oldest_turns(messages, size * (1 - error.share * _PROMPT_SHARE))
            if changed != messages:
                self.request.ignored.add("oldest_messages")
        if changed == messages:
            raise error
        self.call = replace(self.call, body=self.call.body | {"messages": changed})

    async def count_prompt_tokens(self) -> int:
        """Generates nothing, and takes no slot."""
        request = self.request

        def recover(error: DroverError) -> bool:
            if not isinstance(error, EngineLost):
                self.repair(error)
            return False

        rendered = await retried(
            request.retries,
            lambda: request.fetch_once(EngineRequest("/apply-template", self.call.body, 0)),
            recover,
        )
        asked = {"content": rendered["prompt"], "add_special": True, "parse_special": True}
        return len((await request.fetch(EngineRequest("/tokenize", asked, 0)))["tokens"])

    def obstacle(self) -> str:
        return "it is inside a tool call" if self._calling else super().obstacle()

    def _choice(self, event: Json, choice: Json, out: list[Json]) -> None:
        index, reason = choice.get("index", 0), choice.get("finish_reason")
        given = choice.get("delta") or {}
        delta = {
            k: given[k] for k in ("reasoning_content", "content", "tool_calls") if given.get(k)
        }
        if delta:
            self.advance(event)
            self._remember(delta)
        reader = self._readers[index] if self._readers else None
        if reader and (text := reader.settle(delta.pop("content", ""))):
            delta["content"] = text
        if reader and not reader.answering:
            reason = self._read_calls(reader, delta, reason)
        elif self._stop_reader:
            reason = self._read_stops(self._stop_reader, delta, reason)
        for call in delta.get("tool_calls", ()):
            arguments = call.get("function", {}).get("arguments") or ""
            self._arguments.setdefault((index, call["index"]), []).append(arguments)
        if reason == "tool_calls" and self._cut_short(index):
            reason = "stop"
        if self.strict:
            self._check(self.strict, index, delta, reason)
        if index not in self._begun:
            self._begun.add(index)
            opening = {"role": "assistant", "content": ""}
            out.append({"index": index, "delta": opening, "finish_reason": None})
        scores = (choice.get("logprobs") or {}).get("content")
        if delta:
            out.append({"index": index, "delta": delta, "finish_reason": None})
            if scores and self.top_logprobs is not None:
                out[-1]["logprobs"] = logprobs.for_chat(scores, self.top_logprobs)
        if reason:
            self.finished, self._last_finished = self.finished + 1, index
            out.append({"index": index, "delta": {}, "finish_reason": reason})

    def _check(self, strict: StrictSchemas, index: int, delta: Json, reason: str | None) -> None:
        # Renderers change the deltas that they are given.
        self._deltas[index].append(deepcopy(delta) if "tool_calls" in delta else dict(delta))
        if reason not in ("stop", "tool_calls"):
            return
        message, messages = _message(self._deltas.pop(index)), self.call.body["messages"]
        if "tool_calls" not in message and is_prefilled(messages):
            message["content"] = f"{messages[-1]['content']}{message['content']}"
        # A call that was cut short is reported as such, and is not run.
        if reason == "tool_calls" or "tool_calls" not in message:
            strict.check(message)

    def _remember(self, delta: Json) -> None:
        if "content" in delta:
            self._content.append(delta["content"])
        if "reasoning_content" in delta:
            self._reasoning.append(delta["reasoning_content"])
        if "tool_calls" in delta:
            self._calling = True
            delta["tool_calls"] = [{"index": n} | c for n, c in enumerate(delta["tool_calls"])]
            for call in delta["tool_calls"]:
                opening = call.get("id", ""), call.get("function", {}).get("name", "")
                self._openings.setdefault(call["index"], opening)

    def _cut_short(self, choice: int) -> bool:
        """Whether a stop string fell inside a call, which the client must then not run."""
        try:
            for (index, _), pieces in self._arguments.items():
                if index == choice:
                    json.loads("".join(pieces) or "{}", strict=False)
        except (ValueError, RecursionError):
            return True
        return False

    def _read_calls(self, reader: CallReader, delta: Json, reason: str | None) -> str | None:
        if "content" in delta and (calls := reader.feed(delta.pop("content"))):
            self._calling = True
            delta["tool_calls"] = calls
        if reason == "stop" and not reader.calls:
            raise BadRequest(
                "The model ended without the required tool call. Either a stop string cut it "
                "short, or the engine could not turn the tool's parameters into a grammar.",
                param="tool_choice",
            )
        return "tool_calls" if reason == "stop" else reason

    def _read_stops(self, reader: StopReader, delta: Json, reason: str | None) -> str | None:
        last = bool(reason) or "tool_calls" in delta
        if text := reader.feed(delta.pop("content", ""), last=last):
            delta["content"] = text
        self.stop_found = reader.found
        return "stop" if reader.found else reason


def merge_chat(events: list[Json]) -> list[Json]:
    """The choices of a whole reply."""
    choices = []
    for pieces in by_index(events):
        scores = [
            x for piece in pieces if "logprobs" in piece for x in piece["logprobs"]["content"]
        ]
        choices.append(
            {
                "index": pieces[0]["index"],
                "message": _message([piece["delta"] for piece in pieces]),
                "logprobs": {"content": scores, "refusal": None} if scores else None,
                "finish_reason": pieces[-1]["finish_reason"],
            }
        )
    return choices


def _message(deltas: list[Json]) -> Json:
    message: Json = {"role": "assistant", "content": _joined(deltas, "content")}
    if reasoning := _joined(deltas, "reasoning_content"):
        message["reasoning_content"] = reasoning
    if calls := by_index(call for delta in deltas for call in delta.get("tool_calls", ())):
        message["content"] = message["content"] or None
        message["tool_calls"] = [_tool_call(pieces) for pieces in calls]
    return message


def _tool_call(pieces: list[Json]) -> Json:
    parts = [piece.get("function", {}) for piece in pieces]
    function = {name: _joined(parts, name) for name in ("name", "arguments")}
    return {"id": pieces[0].get("id", ""), "type": "function", "function": function}


def _joined(pieces: list[Json], name: str) -> str:
    return "".join(piece.get(name) or "" for piece in pieces)
