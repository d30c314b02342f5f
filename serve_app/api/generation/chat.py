"""A chat reply as OpenAI's chunks, without the fields that they all share."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from serve_app.api.faults import TEMPLATE_REFUSED
from serve_app.api.generation import logprobs
from serve_app.api.generation.filters import CallReader, StopReader
from serve_app.api.generation.progress import Generation
from serve_app.api.http.body import Json
from serve_app.api.job import Job, Order
from serve_app.api.parsing.conversation import without_late_system
from serve_app.errors import BadRequest


class ChatGeneration(Generation):
    """Its events are single choices: `index`, `delta`, `finish_reason`, perhaps `logprobs`."""

    def __init__(
        self,
        job: Job,
        order: Order,
        top: int | None,
        reader: Callable[[], CallReader] | None,
        stops: Sequence[str],
    ) -> None:
        super().__init__(job, order, order.slots)
        self.stops = StopReader(stops) if stops else None
        self._top = top
        self._readers = [reader() for _ in range(self.choices)] if reader else None
        self._plain = top is None and not reader and not stops
        self._greeted: set[int] = set()
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._calling = False
        self._arguments: dict[tuple[int, int], list[str]] = {}

    def feed(self, event: Json, out: list[Json]) -> None:
        for choice in event.get("choices") or ():
            delta = choice.get("delta")
            if (
                self._plain
                and delta
                and len(delta) == 1
                and (text := delta.get("content"))
                and self._content
                and choice["index"] in self._greeted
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

    def finish(self, out: list[Json]) -> None:
        self._choice({}, {"index": 0, "finish_reason": "length"}, out)

    def insert(self, text: str, out: list[Json]) -> None:
        field = "reasoning_content" if self._reasoning and not self._content else "content"
        self._choice({}, {"index": 0, "delta": {field: text}}, out)

    def continued(self) -> Json:
        messages = list(self.order.body["messages"])
        prefilled = messages[-1]["role"] == "assistant"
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

    def repair(self, error: BadRequest) -> bool:
        messages = self.order.body["messages"]
        if error.code != TEMPLATE_REFUSED or (folded := without_late_system(messages)) == messages:
            return False
        self.order = replace(self.order, body=self.order.body | {"messages": folded})
        return True

    def needs_stream(self) -> bool:
        # A whole reply repeats the assistant's prefill, and a stream does not.
        prefilled = self.order.body["messages"][-1]["role"] == "assistant"
        return super().needs_stream() or prefilled or self.stops is not None

    def obstacle(self) -> str:
        return "it is inside a tool call" if self._calling else super().obstacle()

    def _choice(self, event: Json, choice: Json, out: list[Json]) -> None:
        index, reason = choice.get("index", 0), choice.get("finish_reason")
        given = choice.get("delta") or choice.get("message") or {}
        delta = {
            k: given[k] for k in ("reasoning_content", "content", "tool_calls") if given.get(k)
        }
        if delta:
            self.advance(event)
            self._remember(delta)
        reader = self._readers[index] if self._readers else None
        if reader and (text := reader.settle(delta.pop("content", ""), last=bool(reason))):
            delta["content"] = text
        if reader and not reader.answering:
            reason = self._read_calls(reader, delta, reason)
        elif self.stops:
            reason = self._read_stops(self.stops, delta, reason)
        for call in delta.get("tool_calls", ()):
            arguments = call.get("function", {}).get("arguments") or ""
            self._arguments.setdefault((index, call["index"]), []).append(arguments)
        if reason == "tool_calls" and self._cut_short(index):
            reason = "stop"
        if index not in self._greeted:
            self._greeted.add(index)
            greeting = {"role": "assistant", "content": ""}
            out.append({"index": index, "delta": greeting, "finish_reason": None})
        scores = (choice.get("logprobs") or {}).get("content") if self._top is not None else None
        if delta:
            out.append({"index": index, "delta": delta, "finish_reason": None})
            if scores:
                out[-1]["logprobs"] = logprobs.for_chat(scores, self._top or 0)
        if reason:
            self.finished += 1
            out.append({"index": index, "delta": {}, "finish_reason": reason})

    def _remember(self, delta: Json) -> None:
        if "content" in delta:
            self._content.append(delta["content"])
        if "reasoning_content" in delta:
            self._reasoning.append(delta["reasoning_content"])
        if "tool_calls" in delta:
            self._calling = True
            delta["tool_calls"] = [{"index": n} | c for n, c in enumerate(delta["tool_calls"])]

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
        self.stopped = reader.found is not None
        return "stop" if self.stopped else reason


def merge_chat(events: list[Json]) -> list[Json]:
    """The choices of a whole reply."""
    choices: dict[int, Json] = {}
    for event in events:
        delta = event["delta"]
        if "role" in delta:
            message = {"role": "assistant", "content": ""}
            choices[event["index"]] = {
                "index": event["index"],
                "message": message,
                "logprobs": None,
            }
        choice = choices[event["index"]]
        choice["finish_reason"] = event["finish_reason"]
        for name in delta.keys() & {"content", "reasoning_content"}:
            choice["message"][name] = choice["message"].get(name, "") + delta[name]
        for call in delta.get("tool_calls", ()):
            _merge_call(choice["message"], call)
        if scores := event.get("logprobs"):
            choice["logprobs"] = choice["logprobs"] or {"content": [], "refusal": None}
            choice["logprobs"]["content"] += scores["content"]
    return [choices[index] for index in sorted(choices)]


def _merge_call(message: Json, delta: Json) -> None:
    message["content"] = message["content"] or None
    calls = message.setdefault("tool_calls", [])
    if delta["index"] >= len(calls):
        function = {"name": "", "arguments": ""}
        calls.append({"id": delta.get("id", ""), "type": "function", "function": function})
    for name in ("name", "arguments"):
        calls[delta["index"]]["function"][name] += delta.get("function", {}).get(name) or ""
