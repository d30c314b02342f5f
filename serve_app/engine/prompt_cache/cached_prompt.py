"""The prompt that a slot has in its KV cache, and which slot suits a new prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import orjson

Prefixes = Mapping[str, float]
"""The keys of a prompt's prefixes, shortest first, and the fraction of it that each covers."""


@dataclass(frozen=True, slots=True)
class CachedPrompt:
    prefix_tokens: Mapping[str, int] = field(default_factory=dict)
    """The length in tokens of each of its prefixes, by key, with the whole prompt last."""
    tokens: int = 0
    """The length of the prompt and its reply together."""
    last_used: float = 0.0
    saved: bool = True

    def reused_by(self, prefixes: Prefixes) -> int:
        """How many cached tokens a new prompt would reuse."""
        return next((n for key, n in reversed([*self.prefix_tokens.items()]) if key in prefixes), 0)

    def evicted_by(self, prefixes: Prefixes) -> int:
        """How many cached tokens a new prompt would overwrite. A follow-up overwrites none."""
        if not self.prefix_tokens or list(self.prefix_tokens)[-1] in prefixes:
            return 0
        return self.tokens - self.reused_by(prefixes)


def best_slot(cached: Mapping[int, CachedPrompt], prefixes: Prefixes) -> int:
    """The slot with most to reuse, unless more would be evicted; else the least recently used."""

    def rank(slot: int) -> tuple[int, float]:
        reused = cached[slot].reused_by(prefixes)
        worth_it = reused >= cached[slot].evicted_by(prefixes)
        return (-reused if worth_it else 0), cached[slot].last_used

    return min(cached, key=rank)


def fractions(request: Mapping[str, Any], count: int) -> Sequence[float]:
    """Roughly how much of the prompt each of its `count` prefixes covers."""
    messages = request.get("messages")
    if not isinstance(messages, list) or not 0 < len(messages) <= count:
        return [n / count for n in range(1, count + 1)]
    tools = len(orjson.dumps(request.get("tools", "")))
    ends = list(accumulate((len(orjson.dumps(message)) for message in messages), initial=tools))
    return [ends[max(0, n)] / ends[-1] for n in range(len(ends) - count, len(ends))]
