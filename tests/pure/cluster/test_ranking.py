from collections import Counter

import pytest

from serve_app.cluster.routing.ranking import Candidate, PrefixIndex, choose
from tests.support.cluster_states import replica, view

REPLICAS = ["a", "b", "c", "d"]


def pick(loads, own=False, avoid=(), states=None):
    ranked = [Candidate(r, load, (states or {}).get(r, "ready")) for r, load in loads.items()]
    return choose(ranked, own, 4, avoid).id


def test_a_conversation_stays_while_its_replica_has_a_free_slot():
    assert pick({"a": 3, "b": 0}, own=True) == "a"
    assert pick({"a": 4, "b": 0}, own=True) == "b"


def test_a_popular_system_prompt_spreads_evenly():
    holders, loads = PrefixIndex(), Counter()
    for number in range(12):
        prefixes = ("system", f"question {number}")
        liked = holders.prefer(REPLICAS, prefixes, prefixes[-1])
        chosen = pick({r: loads[r] for r in liked.order}, liked.own_cache)
        holders.note(prefixes, prefixes[-1], chosen)
        loads[chosen] += 1
    assert set(loads.values()) == {3}


def test_a_shared_prefix_is_followed_when_that_costs_nothing():
    holders = PrefixIndex()
    holders.note(("system", "one"), "one", "c")
    assert holders.prefer(REPLICAS, ("system", "two"), "two").order[0] == "c"


def test_a_sleeping_replica_is_woken_only_when_no_other_can_start():
    assert pick({"a": 0, "b": 3}, own=True, states={"a": "asleep"}) == "b"
    assert pick({"a": 0, "b": 4}, own=True, states={"a": "asleep"}) == "a"


def test_when_all_are_full_the_shortest_queue_wins():
    assert pick({"a": 7, "b": 5, "c": 6}, own=True) == "b"


def test_prompts_that_a_replica_has_yet_to_read_count_as_load():
    reading, busy = Candidate("a", 1, unread_tokens=40_000), Candidate("b", 3, unread_tokens=200)
    assert choose([reading, busy], False, 4, ()) is busy
    assert choose([reading, busy], False, 1, ()) is busy
    # Its own cache saves a conversation more than the other's prompt can cost it.
    assert choose([reading, busy], True, 4, ()) is reading


def test_failed_replicas_are_a_last_resort():
    assert pick({"a": 0, "b": 9}, avoid={"a"}) == "b"
    assert pick({"a": 0, "b": 9}, states={"a": "restarting"}) == "b"
    assert pick({"a": 0, "b": 9}, avoid={"b"}, states={"a": "restarting"}) == "b"
    assert pick({"a": 0}, avoid={"a"}) == "a"


@pytest.mark.parametrize("opening", [("s", "q1"), ("q1",)])
def test_a_follow_up_goes_where_its_last_turn_went(opening):
    holders = PrefixIndex()
    elsewhere = holders.prefer(REPLICAS, (), "opening").order[-1]
    holders.note(opening, "opening", elsewhere)
    liked = holders.prefer(REPLICAS, (*opening, "a1", "q2"), "opening")
    assert liked.own_cache and liked.order[0] == elsewhere


def test_another_ingress_finds_the_conversation_without_being_told():
    first, second = PrefixIndex(), PrefixIndex()
    first.note(("s", "someone else"), "someone else", "a")
    second.note(("s", "someone else"), "someone else", "b")
    for number in range(50):
        opening = (f"s{number}", f"q{number}")
        began_on = first.prefer(REPLICAS, opening, opening[-1]).order[0]
        assert second.prefer(REPLICAS, (*opening, "a", "q"), opening[-1]).order[0] == began_on


def test_a_new_replica_takes_only_its_share():
    def home(replicas):
        return [PrefixIndex().prefer(replicas, (), f"key {n}").order[0] for n in range(1000)]

    moved = [
        new for old, new in zip(home(REPLICAS), home([*REPLICAS, "e"]), strict=True) if old != new
    ]
    assert set(moved) == {"e"} and 150 < len(moved) < 250


def test_old_prefixes_are_forgotten():
    holders = PrefixIndex(size=2)
    unlikely = holders.prefer(REPLICAS, (), "x").order[-1]
    for prefix in ("one", "two", "three"):
        holders.note((prefix,), prefix, unlikely)
    assert holders.prefer(REPLICAS, ("three",), "x").order[0] == unlikely
    assert holders.prefer(REPLICAS, ("one",), "x").order[0] != unlikely


@pytest.mark.parametrize(
    ("failed", "revision", "avoided"),
    [("a", "", "a"), ("a", "old", "ac"), ("ab", "old", "c"), ("", "new", "ab")],
)
def test_a_continued_reply_goes_where_its_weights_are(failed, revision, avoided):
    revisions = {"a": "old", "b": "old", "c": "new"}
    model = view("m", *(replica(name, revision=each) for name, each in revisions.items()))
    assert model.to_avoid(frozenset(failed), revision) == set(avoided)
