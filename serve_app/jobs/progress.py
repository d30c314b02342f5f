"""Counts a batch's results and tokens, and formats its progress and summary."""

import time
from collections import deque
from dataclasses import dataclass, field
from datetime import timedelta

from serve_app.batch.requests import BatchReply, Outcome

_RECENT_S = 30
_EXAMPLES = 5


@dataclass
class BatchProgress:
    total: int
    succeeded: int = 0
    failed: int = 0
    """`succeeded` and `failed` include the results of earlier runs."""
    tokens_read: int = 0
    tokens_made: int = 0
    examples: list[str] = field(default_factory=list)
    """This run's first failures."""

    def __post_init__(self) -> None:
        self.earlier = self.done
        self.start()

    def start(self) -> None:
        self._began = self._ended = time.monotonic()
        self._samples = deque([(self._began, self.done, 0, 0)])

    @property
    def done(self) -> int:
        return self.succeeded + self.failed

    def count(self, line: int, reply: BatchReply) -> None:
        self._ended = time.monotonic()
        if reply.outcome is not Outcome.DONE:
            self.failed += 1
            if len(self.examples) < _EXAMPLES:
                self.examples.append(f"line {line}: {reply.message:.300}")
        else:
            self.succeeded += 1
            read, made = reply.tokens
            self.tokens_read += read
            self.tokens_made += made

    def status_line(self) -> str:
        """One line of progress. It uses recent rates, which change as replicas come and go."""
        now = time.monotonic()
        self._samples.append((now, self.done, self.tokens_read, self.tokens_made))
        while len(self._samples) > 2 and self._samples[1][0] < now - _RECENT_S:
            self._samples.popleft()
        then, done, read, made = self._samples[0]
        parts = [f"{self.done:,}/{self.total:,} ({self.done * 100 // self.total}%)"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.done > done:
            parts.append(_rate(self.tokens_read - read, self.tokens_made - made, now - then))
            left_s = (self.total - self.done) * (now - then) / (self.done - done)
            parts.append(f"{timedelta(seconds=round(left_s))} left")
        return ", ".join(parts)

    def summary(self) -> list[str]:
        counts = f"{self.succeeded:,} succeeded, {self.failed:,} failed"
        if self.done < self.total:
            counts += f", {self.total - self.done:,} still to do"
        if self.earlier:
            counts += f" ({self.earlier:,} done by earlier runs)"
        lines = [counts]
        if self.tokens_read or self.tokens_made:
            took_s = self._ended - self._began
            lines.append(
                f"{self.tokens_read:,} tokens read and {self.tokens_made:,} generated in "
                f"{took_s:,.1f} s: {_rate(self.tokens_read, self.tokens_made, took_s)}"
            )
        return lines + self.examples


def _rate(read: int, made: int, seconds: float) -> str:
    seconds = max(seconds, 1e-6)
    return f"{made / seconds:,.1f} tokens/s" if made else f"{read / seconds:,.0f} tokens/s read"
