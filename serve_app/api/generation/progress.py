"""What every kind of generation keeps track of, across however many engines it takes."""

from abc import ABC, abstractmethod
from dataclasses import replace

from serve_app.api.http.body import Json
from serve_app.api.job import Job, Order
from serve_app.api.parsing.sampling import is_constrained
from serve_app.errors import BadRequest

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}, "timings_per_token": True}


class Generation(ABC):
    """Turns an engine's events into the client's, and knows how to go on after a cut.

    The engine holds tokens back and merges them, so events can't be counted as tokens. Each
    event carries the engine's own count, and the one beside the last text sent is exact.
    """

    def __init__(self, job: Job, order: Order, choices: int = 1) -> None:
        self.job = job
        self.order = order
        self.choices = choices
        self.finished = 0
        """Choices that have had their last event."""
        self.stopped = False
        """Whether the ingress itself has ended the reply, and the engine should stop."""
        self.sent = 0
        """Tokens of this attempt whose text has gone to the client."""
        self.timings: Json | None = None
        self._earlier = 0
        self._reported: int | None = None
        self._prompts: dict[int, tuple[int, int]] = {}

    @abstractmethod
    def feed(self, event: Json, out: list[Json]) -> None:
        """Append what the client should get for this event, or for a whole reply."""

    @abstractmethod
    def finish(self, out: list[Json]) -> None:
        """Append the event of a reply that has run out of tokens."""

    @abstractmethod
    def insert(self, text: str, out: list[Json]) -> None:
        """Append the event of a token that the engine wrote and could not send."""

    @abstractmethod
    def continued(self) -> Json:
        """The fields that make the engine start after the text already sent."""

    def repair(self, error: BadRequest) -> bool:
        """Change the order so that the engine may take it, if that is possible."""
        return False

    def needs_stream(self) -> bool:
        """Whether a whole reply must be put together from a stream."""
        # A whole reply's usage covers only its first choice.
        return self.choices > 1

    def obstacle(self) -> str:
        """Why the text already sent can't be continued safely, if so."""
        if self.choices > 1:
            return "it has several choices"
        return "it follows a grammar or a JSON format" if is_constrained(self.order.body) else ""

    @property
    def resumed(self) -> bool:
        return self._earlier > 0

    def next_order(self) -> Order | None:
        """The streamed order for the next attempt, or None if the token limit is reached."""
        self._note_prompt()
        self._earlier += self.sent
        self.sent, self.timings, self._reported = 0, None, None
        body: Json = self.order.body | _STREAMED
        if self._earlier:
            body |= self.continued()
            if "max_tokens" in body:
                body["max_tokens"] -= self._earlier
                if body["max_tokens"] <= 0:
                    return None
        return replace(self.order, body=body)

    def advance(self, event: Json) -> None:
        """Count an event that carries output."""
        if timings := event.get("timings"):
            self.timings = timings
            self.sent = timings.get("predicted_n") or self.sent + 1
        else:
            self.sent += 1
        if self.job.record.first_token_s is None:
            self.job.record.first_token_s = self.job.elapsed()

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
        record = self.job.record
        record.prompt_tokens = sum(tokens for tokens, _ in prompts)
        record.cached_tokens = sum(cached for _, cached in prompts)
        record.generated_tokens = self._earlier + (self._reported or self.sent)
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

    def _note_prompt(self) -> None:
        if self.sent and self.timings and not self._earlier:
            self._prompts.setdefault(0, self._prompt_in_timings())
