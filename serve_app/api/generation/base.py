"""What every kind of generation keeps track of, across however many engines it takes."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter

import orjson

from serve_app.api.body import Json
from serve_app.api.generation.sent import Sent
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.errors import DroverError

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}, "timings_per_token": True}
_MOST_WITHHELD = 32
_OTHER_LIMITS = ("n_indent", "t_max_predict_ms")
_LONG_PROMPT_BYTES = 512


@dataclass(eq=False)
class Generation(ABC):
    """Turns an engine's events into the client's, and knows how to go on after a cut.

    The engine holds tokens back and merges them, so events can't be counted as tokens. Each
    event carries the engine's own count, and the one beside the last text sent is exact.

    The fields say what to generate, so `dataclasses.replace` gives one that starts afresh.
    """

    request: AdmittedRequest
    call: EngineRequest

    def __post_init__(self) -> None:
        self.choices: int = self.call.body.get("n", 1)
        self.finished = 0
        """Choices that have had their last event."""
        self.watches_stops = False
        """Whether the ingress itself looks for stop strings, and so needs each token promptly."""
        self.stop_found: str | None = None
        self.sent = 0
        """Tokens of this attempt whose text has gone to the client."""
        self.timings: Json | None = None
        self.rewritten: Counter[int] = Counter()
        """Each choice's tokens in tool calls that were written a second time."""
        self._earlier = 0
        """Tokens that earlier attempts sent."""
        self._reported: int | None = None
        """Tokens of this attempt, by the engine's final count."""
        self._prompts: dict[int, tuple[int, int]] = {}
        """Each prompt's tokens, and how many of them were cached."""
        self._cached_at_first: int | None = None
        """From the first progress event. A prompt that was paused finds more, but read it too."""

    @abstractmethod
    def feed(self, event: Json, out: list[Json]) -> None:
        """Append what the client should get for this event of the engine's."""

    @abstractmethod
    def finish(self, out: list[Json]) -> None:
        """Append the event of a reply that has run out of tokens."""

    @abstractmethod
    def insert(self, text: str, out: list[Json]) -> None:
        """Append the event of text that the engine wrote and did not send."""

    @abstractmethod
    def text(self) -> str:
        """All the text so far."""

    @abstractmethod
    def continued(self) -> Json:
        """The fields that make the engine start after the text already sent."""

    def said(self) -> Sent:
        """The reply so far, as the engine gave it."""
        return Sent(self.text())

    def repair(self, error: DroverError) -> None:
        """Change the call so that the engine may take it, or else raise the engine's refusal."""
        raise error

    def obstacle(self) -> str:
        """Why the text already sent can't be continued as plain text, if so."""
        if self.choices > 1:
            return "it has several choices"
        constrained = "grammar" in self.call.body or "json_schema" in self.call.body
        return "it follows a grammar or a JSON format" if constrained else ""

    def pausable(self) -> bool:
        """Whether the reply would be the same if it were cut and continued."""
        body = self.call.body
        # A continuation draws its random numbers, and counts these limits, from the start again.
        counts = "seed" in body or any(body.get(name, 0) > 0 for name in _OTHER_LIMITS)
        counts = counts or body.get("thinking_budget_tokens", -1) >= 0
        # The text so far would move into the prompt, from which the engine then cuts more.
        infill = self.call.path == "/infill"
        return body.get("cache_prompt", True) and not (counts or infill or self.obstacle())

    @property
    def resumed(self) -> bool:
        return self._earlier > 0

    def next_call(self) -> EngineRequest | None:
        """The call for the next attempt, or None if the token limit is reached."""
        if self.sent and self.timings and not self._earlier:
            self._prompts.setdefault(0, self._prompt_in_timings())
        self._earlier += self.sent
        self.sent, self.timings, self._reported = 0, None, None
        body = self.first_body()
        if self._earlier:
            body |= self.continued()
            if "max_tokens" in body:
                body["max_tokens"] -= self._earlier
                if body["max_tokens"] <= 0:
                    return None
        rereads = self.choices == 1 and body.get("cache_prompt", True)
        return replace(self.call, body=body, rereads=rereads, continues=self.pausable())

    def first_body(self) -> Json:
        """The engine's request for the reply from its start."""
        body: Json = self.call.body | _STREAMED
        # The scheduler follows these, and a busy engine notices a hang-up only when it writes.
        if len(orjson.dumps(body)) > _LONG_PROMPT_BYTES:
            body["return_progress"] = True
        return body

    def note_replayed(self) -> None:
        """This attempt has written again all that was sent, so its counts are the reply's."""
        self.sent, self._earlier = self._earlier, 0

    def withheld_call(self, event: Json) -> EngineRequest | None:
        """If this event ends the reply at its token limit, the call for any text that is missing.

        The engine withholds text that may begin a stop string, and a stream that then reaches
        its limit never gets that text. So those last tokens are generated again, with no `stop`.
        """
        reasons = [
            event.get("stop_type"),
            *(c.get("finish_reason") for c in event.get("choices", ())),
        ]
        if "limit" not in reasons and "length" not in reasons:
            return None
        # The engine reports these other limits in the same words.
        if event.get("truncated") or any(self.call.body.get(name, 0) > 0 for name in _OTHER_LIMITS):
            return None
        # Without the engine's own count, `sent` is only a guess.
        counted = self.sent == (self.timings or {}).get("predicted_n", 0)
        missing = self.call.body.get("max_tokens", 0) - self._earlier - self.sent
        if not counted or not 0 < missing <= _MOST_WITHHELD or self.obstacle():
            return None
        body = self.call.body | (self.continued() if self.text() else {}) | {"max_tokens": missing}
        del body["stop"]
        return replace(self.call, body=body)

    def note_progress(self, progress: Json) -> None:
        if self._cached_at_first is None and self.call.slots == 1:
            self._cached_at_first = progress.get("cache")

    def advance(self, event: Json) -> None:
        """Count an event that carries output."""
        if timings := event.get("timings"):
            self.timings = timings
            self.sent = timings.get("predicted_n") or self.sent + 1
        else:
            self.sent += 1
        if self.request.record.first_token_s is None:
            self.request.record.first_token_s = self.request.elapsed()

    def report(self, event: Json, usage: Json, prompt: int = 0) -> None:
        """Take the engine's usage for one choice of the given prompt."""
        self.timings = event.get("timings") or self.timings
        self._reported = (self._reported or 0) + usage.get("completion_tokens", 0)
        if prompt not in self._prompts:
            # To a continuing engine, the text already sent is part of the prompt.
            tokens = max(0, usage.get("prompt_tokens", 0) - self._earlier)
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
            self._prompts[prompt] = tokens, min(cached, tokens)

    def usage(self) -> Json:
        """The usage so far, which also goes into the request's record."""
        prompts = list(self._prompts.values()) or [self._prompt_in_timings()]
        record = self.request.record
        record.prompt_tokens = sum(tokens for tokens, _ in prompts)
        record.cached_tokens = sum(cached for _, cached in prompts)
        if self._cached_at_first is not None:
            record.cached_tokens = min(record.cached_tokens, self._cached_at_first)
        record.generated_tokens = self._earlier + (self._reported or self.sent)
        record.generated_tokens += self.rewritten.total()
        return {
            "prompt_tokens": record.prompt_tokens,
            "completion_tokens": record.generated_tokens,
            "total_tokens": record.prompt_tokens + record.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": record.cached_tokens},
        }

    def _prompt_in_timings(self) -> tuple[int, int]:
        timings = self.timings or {}
        cached = max(0, timings.get("cache_n", 0))
        return cached + timings.get("prompt_n", 0), cached


def by_index(pieces: Iterable[Json]) -> list[list[Json]]:
    """The pieces of each choice or tool call, in the order in which they came."""
    index = itemgetter("index")
    return [list(group) for _, group in groupby(sorted(pieces, key=index), index)]
