"""The scheduler's decisions, alone and driving a simulated engine."""

from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine.calls import BACKGROUND_WEIGHT, Flow
from serve_app.engine.scheduling.policy import (
    OPENING_TOKENS,
    PATIENCE_S,
    Job,
    Stage,
    order_prompts,
    share_slots,
    updated_leads,
)

BATCH, STEP_S = 64, 0.25
SHORT = 2 * BATCH


def job(key="a", stage=Stage.WAITING, *, background=False, weight=1, slots=1, **fields):
    weight *= BACKGROUND_WEIGHT if background else 1
    return Job(Flow(key, background), weight, slots, stage=stage, **fields)


def writing(key="a", **fields):
    return job(key, Stage.RUNNING, **{"pausable_from": 0, "written": 100} | fields)


@dataclass
class Engine:
    """Each step writes a token for every writer, and reads a batch from the lowest slots."""

    slots: int
    now: float = 0.0
    leads: dict = field(default_factory=dict)
    left: dict = field(default_factory=dict)
    """Tokens that each open job has yet to write, in order of arrival."""
    places: dict = field(default_factory=dict)
    pausable: set = field(default_factory=set)
    written: Counter = field(default_factory=Counter)
    paused: list = field(default_factory=list)

    def add(self, job, tokens, pausable=True):
        self.left[job] = tokens
        if pausable:
            self.pausable.add(job)
        return job

    def step(self):
        self._schedule()
        self._check()
        self._compute()
        self.now += STEP_S

    def _schedule(self):
        start, pause = share_slots(self.left, self.leads, self.slots, self.now)
        for each in pause:
            assert each.stage is Stage.HELD or each.pausable_from <= self.now
            if each.stage is Stage.RUNNING:
                self.paused.append(each)
                each.resumed, each.unread, each.written = True, 1, 0
            each.stage, each.pausable_from = Stage.WAITING, float("inf")
            del self.places[each]
        for each in start:
            each.stage, each.last_turn = Stage.HELD, min(each.last_turn, self.now)
            self.places[each] = min(set(range(self.slots)) - set(self.places.values()))
        start, pause = order_prompts(self.left, SHORT, self.now)
        for each in pause:
            assert each in self.pausable
            each.stage, each.pausable_from = Stage.HELD, float("inf")
        for each in start:
            each.stage = Stage.READING

    def _check(self):
        free = self.slots - sum(each.slots for each in self.places)
        assert free >= 0
        # A slot is empty only while it is kept for a job that needs more than are free.
        waiting = [each for each in self.left if each.stage is Stage.WAITING]
        assert not waiting or any(each.slots > free for each in waiting)
        assert not self.left or any(j.stage in (Stage.READING, Stage.RUNNING) for j in self.left)

    def _compute(self):
        served, room = Counter(), BATCH
        for each in sorted(self.places, key=self.places.get):
            if each.stage is Stage.RUNNING:
                tokens = 1
                self.left[each] -= 1
                self.written[each.flow] += 1
                each.written += 1
            elif each.stage is Stage.READING and room:
                read = min(room, each.unread)
                room, tokens = room - read, read / 4
                each.unread, each.begun, each.last_turn = each.unread - read, True, self.now
                each.stage = Stage.READING if each.unread else Stage.RUNNING
            else:
                continue
            served[each.flow] += tokens / each.weight
            had_a_turn = each.stage is Stage.READING or each.written >= 4
            each.pausable_from = self.now if had_a_turn and each in self.pausable else float("inf")
            if not self.left[each]:
                del self.left[each], self.places[each]
        waiting = {each.flow for each in self.left if each.stage is Stage.WAITING}
        self.leads = updated_leads(self.leads, served, waiting) if waiting else {}


REQUESTS = st.fixed_dictionaries(
    {
        "key": st.sampled_from("abc"),
        "background": st.booleans(),
        "slots": st.sampled_from([1, 1, 1, 2, 3]),
        "unread": st.sampled_from([1, 30, 200, 1500]),
        "tokens": st.sampled_from([1, 10, 200]),
        "pausable": st.booleans(),
    }
)
WEIGHTS = st.fixed_dictionaries(dict.fromkeys("abc", st.sampled_from([0.5, 1, 3])))


def send(engine, weights, *, tokens, pausable, slots, **fields):
    made = job(weight=weights[fields["key"]], slots=min(slots, engine.slots), **fields)
    return engine.add(made, tokens, pausable and made.slots == 1)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.integers(1, 4), WEIGHTS, st.lists(st.tuples(st.integers(0, 20), REQUESTS), max_size=12))
def test_every_request_ends_and_no_slot_idles_while_work_waits(slots, weights, arrivals):
    engine = Engine(slots)
    for delay, request in arrivals:
        for _ in range(delay):
            engine.step()
        send(engine, weights, **request)
    # Twice what they would take one after another, which no amount of pausing may exceed.
    for _ in range(2 * sum(r["tokens"] + r["unread"] // BATCH + 1 for _, r in arrivals)):
        if engine.left:
            engine.step()
    assert not engine.left
    assert engine.written.total() == sum(request["tokens"] for _, request in arrivals)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 4), WEIGHTS, REQUESTS, st.lists(REQUESTS, min_size=1, max_size=3))
def test_no_request_starves_under_a_flood_that_never_ends(slots, weights, request, kinds):
    engine, flood = Engine(slots), {}
    for step in range(100_000):
        for number in range(len(kinds) * (slots + 1)):
            if flood.get(number) not in engine.left:
                flood[number] = send(engine, weights, **kinds[number % len(kinds)])
        if step == 10:
            watched = send(engine, weights, **request)
        engine.step()
        if step > 10 and watched not in engine.left:
            return
    pytest.fail(f"{watched} never ended")


@pytest.mark.parametrize("slots", [1, 3, 4])
@pytest.mark.parametrize(
    ("other", "ratio"), [({}, 1), ({"weight": 3}, 3), ({"background": True}, BACKGROUND_WEIGHT)]
)
def test_two_floods_get_tokens_by_their_weights_whatever_their_lengths(slots, other, ratio):
    engine = Engine(slots)
    for _ in range(30_000 // slots):
        if sum(each.flow.key == "a" for each in engine.left) <= slots:
            first = engine.add(job("a", unread=1), 50)
        if sum(each.flow.key == "b" for each in engine.left) <= slots:
            second = engine.add(job("b", unread=1, **other), 2000)
        engine.step()
    assert engine.written[second.flow] / engine.written[first.flow] == pytest.approx(ratio, rel=0.2)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 4), st.lists(REQUESTS, max_size=10))
def test_a_key_that_is_alone_is_never_paused_while_it_writes(slots, requests):
    engine = Engine(slots)
    for request in requests:
        send(engine, {"a": 1}, **request | {"key": "a", "background": False})
        engine.step()
    while engine.left:
        engine.step()
    assert not engine.paused


def test_a_newcomer_takes_its_share_from_a_flood_and_no_more():
    flood, new = [writing() for _ in range(4)], [job("b") for _ in range(4)]
    assert share_slots([*flood, job(), *new], {}, 4, 0) == (new[:2], [flood[3], flood[2]])


def test_batch_work_gives_way_and_the_cheapest_pause_is_chosen():
    kinds = [
        job(stage=Stage.HELD, background=True),
        writing(background=True),
        writing(background=True, wasteful=True, written=10),
        writing(background=True, wasteful=True, written=50),
        writing(background=True, pausable_from=1),
    ]
    live = [job() for _ in range(5)]
    assert share_slots([*kinds, *live], {}, 5, 0) == (live[:4], kinds[:4])


def test_batch_work_pauses_no_interactive_call_and_discards_nothing():
    leads = {Flow("a", False): 1e6, Flow("a", True): 1e6}
    running = [writing(), writing(background=True, wasteful=True)]
    assert share_slots([*running, job("b", background=True)], leads, 2, 0) == ([], [])


def test_nothing_is_paused_for_a_wide_call_until_it_can_have_all_its_slots():
    running = [writing(background=True), writing(background=True, pausable_from=5)]
    jobs = [*running, wide := job(slots=2)]
    assert share_slots(jobs, {}, 2, 0) == ([], [])
    assert share_slots(jobs, {}, 2, 5) == ([wide], running[::-1])


def test_a_paused_call_goes_before_its_keys_new_ones():
    new, paused = job(), job(resumed=True)
    assert share_slots([new, paused], {}, 1, 0).start == [paused]


def test_a_flow_saves_up_nothing_while_it_asks_for_nothing():
    a, b = Flow("a", False), Flow("b", False)
    assert updated_leads({}, {a: 5000, b: 10}, [a]) == {}
    assert updated_leads({a: 5}, {a: 100, b: 10}, [a, b]) == {a: 95}


def test_a_long_prompt_gives_way_to_a_short_request_until_it_is_owed_a_turn():
    long = job(stage=Stage.READING, unread=5000, begun=True, pausable_from=0, last_turn=0)
    short = job(stage=Stage.HELD, unread=20)
    assert order_prompts([long, short], SHORT, 0) == ([short], [long])
    assert order_prompts([long, short], SHORT, PATIENCE_S) == ([], [])
    long.stage, short.stage = Stage.HELD, Stage.RUNNING
    assert order_prompts([long, short], SHORT, 0) == ([], [])
    assert order_prompts([long, short], SHORT, PATIENCE_S) == ([long], [])
    short.written = OPENING_TOKENS
    assert order_prompts([long, short], SHORT, 0) == ([long], [])


def test_long_prompts_of_one_size_are_read_one_after_another():
    jobs = [job(stage=Stage.READING, unread=4000, pausable_from=0, last_turn=99)]
    jobs += [job(stage=Stage.HELD, unread=5000, last_turn=0) for _ in range(3)]
    assert order_prompts(jobs, SHORT, 100) == ([], [])


def test_batch_work_that_can_displace_no_one_does_not_stop_a_key_that_can():
    running, batch, other = [writing("a") for _ in range(4)], job("c", background=True), job("b")
    leads = {running[0].flow: 20_000, other.flow: 4000}
    moves = share_slots([*running, batch, other], leads, 4, 1)
    assert (moves.start, len(moves.pause)) == ([other], 1)


@pytest.mark.parametrize("in_pieces", [False, True])
def test_the_end_of_a_prompt_gives_way_only_if_it_is_read_in_pieces(in_pieces):
    flow = Flow("", False)
    reading = Job(flow, 1, 1, unread=900, stage=Stage.READING, pausable_from=0, in_pieces=in_pieces)
    newcomer = Job(flow, 1, 1, unread=20, stage=Stage.HELD)
    assert order_prompts([reading, newcomer], 1024, 1) == ([newcomer], [reading] * in_pieces)
