"""A text completion, in OpenAI's form and in llama.cpp's own."""

from collections import defaultdict
from collections.abc import Sequence

from serve_app.api.generation import logprobs
from serve_app.api.generation.progress import Generation
from serve_app.api.http.body import Json
from serve_app.api.job import Job, Order
from serve_app.api.parsing.prompts import extended


class TextGeneration(Generation):
    """Its events are single choices: `index`, `text`, `logprobs` and `finish_reason`."""

    def __init__(
        self, job: Job, order: Order, prompts: Sequence[str], top: int | None, echo: bool
    ) -> None:
        """`prompts` holds each prompt's text, for the echo and for offsets."""
        self._each = order.body.get("n", 1)
        super().__init__(job, order, len(prompts) * self._each)
        self._top = top
        self._offsets = [len(prompt) for prompt in prompts for _ in range(self._each)]
        self._echoes = {n: prompts[n // self._each] for n in range(self.choices)} if echo else {}
        self._text: list[str] = []
        self._held: defaultdict[int, list[Json]] = defaultdict(list)

    def feed(self, event: Json, out: list[Json]) -> None:
        if "choices" not in event:
            event = _as_openai(event)
        index = 0
        for choice in event["choices"]:
            index, text, reason = choice["index"], choice["text"], choice.get("finish_reason")
            scores = None if self._top is None else self._scores(choice, self._top)
            if text:
                self._text.append(text)
                self.advance(event)
            elif not reason:
                continue
            if self._echoes:
                text = self._echoes.pop(index, "") + text
            if reason:
                self.finished += 1
            out.append({"index": index, "text": text, "logprobs": scores, "finish_reason": reason})
        if usage := event.get("usage"):
            self.report(event, usage, index // self._each)

    def finish(self, out: list[Json]) -> None:
        self.feed({"choices": [{"index": 0, "text": "", "finish_reason": "length"}]}, out)

    def insert(self, text: str, out: list[Json]) -> None:
        self.feed({"choices": [{"index": 0, "text": text}]}, out)

    def continued(self) -> Json:
        self._held.clear()
        return _after(self.order, "".join(self._text))

    def _scores(self, choice: Json, top: int) -> Json | None:
        # Scores wait for their text, which the engine holds back while it may be a stop string.
        index = choice["index"]
        self._held[index] += (choice.get("logprobs") or {}).get("content") or ()
        if not choice["text"]:
            return None
        shaped = logprobs.for_text(self._held.pop(index), top, self._offsets[index])
        self._offsets[index] += len(choice["text"])
        return shaped


class NativeGeneration(Generation):
    """Its events are the engine's own, with the counts of all attempts and no file path."""

    def __init__(self, job: Job, order: Order, timings: bool) -> None:
        super().__init__(job, order)
        self._with_timings = timings
        self._text: list[str] = []

    def feed(self, event: Json, out: list[Json]) -> None:
        if text := event.get("content"):
            self._text.append(text)
            self.advance(event)
        if event.get("stop"):
            self.finished = 1
            self.report(event, _as_openai(event)["usage"])
            event["model"] = self.job.name
        elif not self._with_timings:
            event.pop("timings", None)
        if self.resumed:
            usage = self.usage()
            event["tokens_predicted"] = usage["completion_tokens"]
            event["tokens_evaluated"] = usage["prompt_tokens"]
            event.pop("prompt", None)
        out.append(event)

    def finish(self, out: list[Json]) -> None:
        self.feed({"index": 0, "content": "", "stop": True, "stop_type": "limit"}, out)

    def insert(self, text: str, out: list[Json]) -> None:
        self.feed({"index": 0, "content": text, "stop": False}, out)

    def continued(self) -> Json:
        return _after(self.order, "".join(self._text))


def merge_text(events: list[Json]) -> list[Json]:
    """The choices of a whole reply."""
    choices: dict[int, Json] = {}
    for event in events:
        choice = choices.setdefault(event["index"], event)
        if choice is event:
            continue
        choice["text"] += event["text"]
        choice["finish_reason"] = event["finish_reason"]
        for name, values in (event["logprobs"] or {}).items():
            choice["logprobs"][name] += values
    return [choices[index] for index in sorted(choices)]


def merge_native(events: list[Json]) -> Json:
    """A whole reply."""
    reply = events[-1] | {"content": "".join(event.get("content", "") for event in events)}
    for name in ("tokens", "completion_probabilities"):
        if items := [item for event in events for item in event.get(name, ())]:
            reply[name] = items
    return reply


def _after(order: Order, text: str) -> Json:
    # For /infill, the engine puts `prompt` at the end of the prefix.
    return {"prompt": extended(order.body.get("prompt", ""), text)}


def _as_openai(event: Json) -> Json:
    choice = {
        "index": event.get("index", 0),
        "text": event.get("content", ""),
        "logprobs": {"content": event.get("completion_probabilities")},
    }
    shaped = {"choices": [choice], "timings": event.get("timings")}
    if event.get("stop"):
        choice["finish_reason"] = "length" if event.get("stop_type") == "limit" else "stop"
        shaped["usage"] = {
            "prompt_tokens": event.get("tokens_evaluated", 0),
            "completion_tokens": event.get("tokens_predicted", 0),
            "prompt_tokens_details": {
                "cached_tokens": (event.get("timings") or {}).get("cache_n", 0)
            },
        }
    return shaped
