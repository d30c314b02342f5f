"""The routing rules: which replica should take a call."""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_TOKENS_PER_CALL = 1000
"""Reading this many prompt tokens takes about as long as writing one reply."""


@dataclass(frozen=True, slots=True)
class Candidate:
    id: str
    load: int
    """Calls that it has accepted, running or queued."""
    state: str = "ready"
    unread_tokens: int = 0
    """Of those calls' prompts."""

    @property
    def work(self) -> int:
        return self.load + self.unread_tokens // _TOKENS_PER_CALL


@dataclass(frozen=True, slots=True)
class Preference:
    order: list[str]
    """Replica ids, the likeliest holder of the call's cache first."""
    own_cache: bool
    """The cache is this conversation's own, not an opening that many share."""


class PrefixIndex:
    """The replica that last got each prompt prefix, for the most recent prefixes."""

    def __init__(self, size: int = 20_000) -> None:
        self._size = size
        self._replicas: OrderedDict[str, str] = OrderedDict()

    def note(self, prefixes: Sequence[str], affinity: str, replica: str) -> None:
        for prefix in (*prefixes[:1], *prefixes[-8:], f"affinity {affinity}"):
            self._replicas[prefix] = replica
            self._replicas.move_to_end(prefix)
        while len(self._replicas) > self._size:
            self._replicas.popitem(last=False)

    def prefer(
        self, replicas: Collection[str], prefixes: Sequence[str], affinity: str
    ) -> Preference:
        # Every ingress computes the same order, and a new replica changes it only for its share.
        order = sorted(
            replicas,
            key=lambda r: hashlib.md5(f"{affinity}/{r}".encode(), usedforsecurity=False).digest(),
        )
        has_history = len(prefixes) > 2
        clues = [*reversed(prefixes[1:]), f"affinity {affinity}"]
        # A first message may be everyone's system prompt. A conversation of which nothing else is
        # known came through another ingress, which used the order above.
        clues += () if has_history else prefixes[:1]
        for clue in clues:
            if (holder := self._replicas.get(clue, "")) in replicas:
                order.remove(holder)
                order.insert(0, holder)
                break
        return Preference(order, own_cache=has_history)


def suitable(candidate: Candidate, avoid: Collection[str]) -> bool:
    """A replica that is not suitable gets the call only if no other is."""
    return candidate.id not in avoid and candidate.state != "restarting"


def choose(
    ranked: Sequence[Candidate], own_cache: bool, slots: int, avoid: Collection[str]
) -> Candidate:
    """The first of `ranked` that can start the call now, or else the one with the least work."""
    usable = (
        [c for c in ranked if suitable(c, avoid)]
        or [c for c in ranked if c.state != "restarting"]
        or list(ranked)
    )
    free = [c for c in usable if c.load < slots]
    if awake := [c for c in free if c.state != "asleep"]:
        # A conversation's own cache is worth any free slot on its replica. A system prompt that
        # many share is not: that replica takes only its share of the load.
        share = math.ceil((sum(c.work for c in awake) + 1) / len(awake))
        return next(c for c in awake if c.work < share or (own_cache and c is ranked[0]))
    return free[0] if free else min(usable, key=lambda c: c.work)
