"""What a slot holds, and which slot suits a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import orjson

Chain = Mapping[str, float]
"""Keys of ever longer beginnings of a prompt, and the part of the prompt that each covers."""


@dataclass(frozen=True, slots=True)
class Holding:
    marks: Mapping[str, int] = field(default_factory=dict)
    """The tokens under each key of the prompt that the slot ran last, the whole prompt last."""
    tokens: int = 0
    """Those and the reply's."""
    used: float = 0.0
    saved: bool = True

    def shared(self, chain: Chain) -> int:
        return next((n for key, n in reversed(list(self.marks.items())) if key in chain), 0)

    def lost(self, chain: Chain) -> int:
        """Tokens that running this prompt here would overwrite. A follow-up keeps the reply."""
        if not self.marks or list(self.marks)[-1] in chain:
            return 0
        return self.tokens - self.shared(chain)


def best_slot(holdings: Mapping[int, Holding], chain: Chain) -> int:
    """The slot that shares most, unless more would be lost; else the least recently used."""

    def rank(slot: int) -> tuple[int, float]:
        holding = holdings[slot]
        shared = holding.shared(chain)
        return (-shared if shared >= holding.lost(chain) else 0), holding.used

    return min(holdings, key=rank)


def shares(request: Mapping[str, Any], count: int) -> Sequence[float]:
    """Roughly how much of the prompt each of its `count` prefixes covers."""
    messages = request.get("messages")
    if not isinstance(messages, list) or not 0 < len(messages) <= count:
        return [n / count for n in range(1, count + 1)]
    tools = len(orjson.dumps(request.get("tools", "")))
    ends = list(accumulate((len(orjson.dumps(message)) for message in messages), initial=tools))
    return [ends[max(0, n)] / ends[-1] for n in range(len(ends) - count, len(ends))]
