"""Whether a call has stalled an engine, and which one. These are pure functions."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto

from serve_app.engine.calls import json_object

SHARED_S = 3.0
"""CPU time for which one step may hold up other calls, beyond what the model's work explains."""
ALONE_S = 20.0
"""The same while no other call waits."""
_SLOWDOWN = 10
_STEP_TOKENS = 32
"""A step that only writes takes no longer than reading this many tokens."""
_DOUBLING_DEPTH = 4096
"""A token this deep in the context takes about twice as long."""
_ONE_THREAD_DOUBLING_DEPTH = 512
"""The worst case, for an engine whose work in the model also runs on a lone thread."""
_COMPILING_S = 60.0
_GPU_COMPILING_S = 10.0
_COPIED_BYTES_PER_S = 250e6
_GPU_COPIED_BYTES_PER_S = 50e6
_COSTLY = (
    "grammar",
    "json_schema",
    "response_format",
    "tools",
    "dry_multiplier",
    "dry_sequence_breakers",
    "logit_bias",
    "n_probs",
    "top_logprobs",
)


class Phase(Enum):
    SENT = auto()
    """The engine has not answered it yet."""
    READING = auto()
    FIRST_TOKEN = auto()
    """The engine has reported the whole prompt, which it does just before it samples."""
    WRITING = auto()


@dataclass(frozen=True, slots=True, eq=False)
class Observed:
    """A call that the engine may be working on."""

    phase: Phase
    costly: bool = False
    unread: int = 0
    """At most this many tokens of its prompt are left."""
    depth: int = 0
    """About how many tokens its slot holds."""
    media: bool = False
    gone: bool = False
    """Its client has left, which a stalled engine does not notice."""
    unreported: bool = False
    """It has no token yet, and the engine will not say when it has read the prompt."""


@dataclass(frozen=True, slots=True)
class Speed:
    """What explains a long step of one engine."""

    token_s: float
    """To read a token at the start of the context."""
    batch: int
    recent_token_s: float = 0.0
    answers_while_computing: bool = False
    """Newer builds do, so a silent loop is not in the model."""
    gpu: bool = False
    one_thread: bool = False
    speculates: bool = False
    cold: bool = False
    """It has not written a token yet."""
    cache_bytes: int = 0
    saving_bytes: int = 0
    """Of the slots that are being saved or restored."""


def costly_fields(body: bytes) -> tuple[str, ...]:
    """The fields of a request whose cost in the engine's loop has no bound."""
    request = json_object(body)
    return tuple(name for name in _COSTLY if request.get(name) not in _harmless(name))


def _harmless(name: str) -> tuple[object, ...]:
    return (None, {"type": "text"}) if name == "response_format" else (None, 0, "", [], {})


def explained_s(calls: Collection[Observed], speed: Speed) -> float:
    """The most CPU time for which a healthy engine's loop could be silent with these calls."""
    if any(call.media and call.unread for call in calls):
        return math.inf
    # A new call may move conversations between the slots and the prompt cache.
    copied = speed.saving_bytes + speed.cache_bytes * any(c.phase is Phase.SENT for c in calls)
    total = copied / (_GPU_COPIED_BYTES_PER_S if speed.gpu else _COPIED_BYTES_PER_S)
    # The loop itself may wait for a GPU, or run a draft model.
    if speed.gpu or speed.speculates or not speed.answers_while_computing:
        tokens = _STEP_TOKENS + len(calls) + min(speed.batch, sum(call.unread for call in calls))
        depth = max((call.depth for call in calls), default=0)
        doubling = _ONE_THREAD_DOUBLING_DEPTH if speed.one_thread else _DOUBLING_DEPTH
        token_s = max(speed.recent_token_s, speed.token_s * (1 + depth / doubling))
        total += _SLOWDOWN * tokens * token_s
    if not speed.answers_while_computing:
        # A GPU's kernels are compiled when they are first used.
        total += _COMPILING_S if speed.cold else _GPU_COMPILING_S if speed.gpu else 0
    return total


def suspects(
    calls: Collection[Observed], speed: Speed, stuck_s: float, open_calls: int
) -> list[Observed]:
    """The calls that may have stalled the engine, or none if it should be left to go on.

    `calls` were sent before the loop fell silent. Since then one thread has run alone for
    `stuck_s`. That is CPU time, so a machine that is busy or swapping adds nothing to it.
    """
    found = [call for call in calls if call.costly]
    found = [
        call for call in found if call.phase is not Phase.READING or call.unread <= speed.batch
    ]
    if any(call.phase is Phase.FIRST_TOKEN for call in found):
        # A prompt with no reports may have ended in the same batch.
        found = [call for call in found if call.phase is Phase.FIRST_TOKEN or call.unreported]
    alone = len(found) == 1 and open_calls <= (not found[0].gone)
    limit_s = (ALONE_S if alone else SHARED_S) + explained_s(calls, speed)
    return found if stuck_s >= limit_s else []


def lone_thread_s(used_s: Collection[float]) -> float:
    """The busiest thread's time, if the others were idle. The model's work occupies several."""
    most = max(used_s, default=0.0)
    return most if sum(used_s) <= 1.25 * most else 0.0
