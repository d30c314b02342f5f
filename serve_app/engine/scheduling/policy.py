"""Which calls get an engine's slots, and whose prompt it reads next. These are pure functions."""

import math
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from serve_app.engine.calls import Flow

SLOT_TOKENS = 256
"""A slot that a flow holds counts as this many tokens served."""
MARGIN_TOKENS = 128
"""How far ahead a flow must be to lose a slot. Without it, two would swap at every token."""
PATIENCE_S = 4.0
"""How long others may keep the oldest prompt from being read."""
OPENING_TOKENS = 32
"""What a call may write at full speed before the long prompt that it passed is resumed."""
GAP_S = 1.0
"""A prompt is read in pieces if a batch would keep streams waiting for longer."""
SMALLEST_PIECE = 72
"""A CPU's attention is several times slower below 64 tokens, and the engine splits a few off."""
_PIECE_S, _LONE_PIECE_S = 0.65, 2.5


class Stage(Enum):
    WAITING = auto()
    """For a slot."""
    HELD = auto()
    """It has its slots, and waits for the engine to finish another prompt."""
    READING = auto()
    RUNNING = auto()
    """It is writing, or it is not a stream and so can't be observed."""


@dataclass(slots=True, eq=False)
class Job:
    """What the scheduler knows of one call."""

    flow: Flow
    weight: float
    slots: int
    streamed: bool = True
    resumed: bool = False
    live: bool = False
    """Whether someone waits for each of its tokens."""
    unread: int = 0
    """Tokens of its prompt. An estimate, until the engine reports them."""
    stage: Stage = Stage.WAITING
    begun: bool = False
    """Whether the engine has read any of its prompt."""
    in_pieces: bool = False
    """Whether its prompt is being read in pieces, between which a pause costs nothing."""
    written: int = 0
    served: float = 0.0
    """Tokens that are yet to be added to its flow's lead."""
    last_turn: float = math.inf
    """When it first got its slots, or when its last turn at reading ends."""
    pausable_from: float = math.inf
    wasteful: bool = False
    """Whether a pause throws away what it has written."""


class Moves(NamedTuple):
    start: list[Job]
    pause: list[Job]


def updated_leads(
    leads: Mapping[Flow, float], served: Mapping[Flow, float], waiting: Iterable[Flow]
) -> dict[Flow, float]:
    """How far each flow is ahead of the least served one that waits, in tokens over weight.

    None is ever behind that one, so a flow can't save up a share that it does not ask for.
    """
    totals = {flow: leads.get(flow, 0) + served.get(flow, 0) for flow in {*leads, *served}}
    floor = min((totals.get(flow, 0) for flow in waiting), default=0)
    return {flow: total - floor for flow, total in totals.items() if total > floor}


def share_slots(
    jobs: Collection[Job], leads: Mapping[Flow, float], slots: int, now: float
) -> Moves:
    """The jobs that get slots, and those that give theirs up. `jobs` is in order of arrival.

    The next slot goes to the flow that would then have had least. That flow's first job holds up
    the others until it has all its slots, so one that needs several cannot starve.
    """
    held: Counter[Flow] = Counter()
    waiting: dict[Flow, deque[Job]] = {}
    pausable = []
    for job in jobs:
        if job.stage is Stage.WAITING:
            waiting.setdefault(job.flow, deque()).append(job)
            continue
        held[job.flow] += job.slots
        if job.slots == 1 and (job.stage is Stage.HELD or job.pausable_from <= now):
            pausable.append(job)
    for flow, queue in waiting.items():
        waiting[flow] = deque(sorted(queue, key=lambda job: not (job.resumed or job.begun)))

    def standing(job: Job, more_tokens: float) -> float:
        return leads.get(job.flow, 0) + (held[job.flow] * SLOT_TOKENS + more_tokens) / job.weight

    def displaceable(job: Job, claim: float) -> list[Job]:
        others = (other for other in reversed(pausable) if _may_displace(job, other))
        return [other for other in others if standing(other, -MARGIN_TOKENS) > claim]

    moves, free = Moves([], []), slots - held.total()
    while waiting:
        job = min((queue[0] for queue in waiting.values()), key=lambda j: standing(j, SLOT_TOKENS))
        claim, victims = standing(job, job.slots * SLOT_TOKENS), []
        if not free and job.slots == 1 and not displaceable(job, claim):
            # No slot is being kept for it, so it need not stop another flow from taking one.
            del waiting[job.flow]
            continue
        while free < job.slots:
            if not (ahead := displaceable(job, claim)):
                return moves
            victim = max(ahead, key=lambda other: (standing(other, 0), -_pause_cost(other)))
            pausable.remove(victim)
            victims.append(victim)
            held[victim.flow] -= 1
            free += 1
        moves.start.append(waiting[job.flow].popleft())
        moves.pause.extend(victims)
        held[job.flow] += job.slots
        free -= job.slots
        if not waiting[job.flow]:
            del waiting[job.flow]
    return moves


def _may_displace(job: Job, other: Job) -> bool:
    if job.flow.background == other.flow.background:
        return job.flow != other.flow and not other.wasteful
    return other.flow.background


def _pause_cost(job: Job) -> int:
    if job.wasteful:
        return 3 + job.written
    return (Stage.HELD, Stage.READING, Stage.RUNNING).index(job.stage)


def order_prompts(jobs: Collection[Job], short: int, now: float) -> Moves:
    """The held jobs to send to the engine, and the reading ones to take back from it.

    The engine reads one prompt at a time, in the order of its slots. So it is given all the
    prompts of up to `short` tokens, or else only the shortest.
    """
    readers = [job for job in jobs if job.stage is Stage.HELD or job.stage is Stage.READING]
    if not readers:
        return Moves([], [])

    def is_short(job: Job) -> bool:
        return job.unread <= (min(short, 2 * SMALLEST_PIECE) if job.in_pieces else short)

    oldest, first = readers[0], min(readers, key=lambda job: (job.flow.background, job.unread))
    passed = oldest.stage is Stage.HELD or not is_short(oldest)
    if passed and now - oldest.last_turn >= PATIENCE_S:
        wanted = [oldest]
    elif is_short(first):
        wanted = [job for job in readers if is_short(job)]
    elif first.stage is Stage.HELD and first.begun and _passed_by_an_opening(first, jobs):
        wanted = []
    else:
        wanted = [first]
    long = (job for job in readers if job.stage is Stage.READING and not is_short(job))
    return Moves(
        [job for job in wanted if job.stage is Stage.HELD],
        [job for job in long if job not in wanted and job.pausable_from <= now],
    )


def _passed_by_an_opening(reader: Job, jobs: Collection[Job]) -> bool:
    """Beside a prompt, a reply gets one token for each batch, which would drag out a short one."""
    later = False
    for job in jobs:
        opening = job.stage is Stage.RUNNING and job.streamed and job.written < OPENING_TOKENS
        if later and opening and job.flow.background <= reader.flow.background:
            return True
        later = later or job is reader
    return False


def piece_size(token_s: float, last: int) -> int:
    """It starts small and at most doubles, since `token_s` may be from a shallower prompt."""
    return max(SMALLEST_PIECE, min(2 * last, int(_PIECE_S / token_s)))


def lone_piece_size(token_s: float, batch: int) -> int:
    """With no stream beside it. Such pieces cost little, and a newcomer waits for only one."""
    return max(SMALLEST_PIECE, batch // 2, min(batch, int(_LONE_PIECE_S / token_s)))


def piece_end(start: int, size: int, total: int) -> int | None:
    """Where the next piece ends, or None if the call itself should read the rest."""
    end = min(start + size, total - SMALLEST_PIECE)
    return end if total - start > size and end - start >= SMALLEST_PIECE else None
