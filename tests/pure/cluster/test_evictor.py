from serve_app.cluster.scaling.eviction import STARTUP_S, Demand
from serve_app.cluster.scaling.evictor import Decisions, Evictor
from serve_app.cluster.state.records import ReplicaCap
from serve_app.cluster.state.views import ReplicaView
from tests.support.cluster_states import traffic
from tests.support.evictions import NOW, PENDING, cluster, model, running

WAITING = {"new": Demand(in_flight=1)}
CAP = ReplicaCap(replicas=0, claimant="new", had=0, owner="me")
NOTHING = Decisions([])


def full(*models, **more):
    return cluster(*models, total={"CPU": 2}, **more)


def over_time(state, local, seconds):
    """One evictor's decisions, this many seconds after its first."""
    evictor, decided = Evictor("me", lambda: seconds[len(decided)]), []
    for passed in seconds:
        decided.append(evictor.decide(state, local, NOW + passed))
    return decided


def test_an_idle_model_is_capped_for_one_that_waits():
    state = full(model("old", running()), model("new", PENDING))
    assert Evictor("me").decide(state, WAITING, NOW) == Decisions([], {"old": CAP})
    assert Evictor("me").decide(state, {}, NOW) == NOTHING


def test_calls_that_wait_in_another_ingress_count():
    elsewhere = traffic("new", other=(1, 0, 0))
    state = full(model("old", running()), model("new", PENDING), traffic=elsewhere)
    assert Evictor("me").decide(state, {}, NOW).caps == {"old": CAP}


def test_no_second_model_is_capped_while_the_first_has_yet_to_obey():
    state = cluster(model("a", running(), cap=CAP), model("b", running()), model("new", PENDING))
    assert Evictor("me").decide(state, WAITING, NOW) == NOTHING


def test_only_its_owner_lifts_a_cap_and_only_when_the_claimant_is_placed_or_gone():
    evicted = model("old", cap=CAP)
    assert Evictor("me").decide(full(evicted, model("new", PENDING)), WAITING, NOW) == NOTHING
    for state in (full(evicted, model("new", running())), full(evicted)):
        assert Evictor("me").decide(state, WAITING, NOW).lifted == ["old"]
        assert Evictor("other").decide(state, WAITING, NOW) == NOTHING


def test_a_cap_that_brought_the_claimant_nothing_is_lifted():
    state = full(model("old", cap=CAP), model("new", PENDING))
    decided = over_time(state, WAITING, [n * STARTUP_S for n in range(4)])
    assert [each.lifted for each in decided] == [[], [], [], ["old"]]


def test_a_busy_model_keeps_its_replica_for_a_turn():
    busy = WAITING | {"old": Demand(in_flight=1)}
    state = full(model("old", running(ready=NOW)), model("new", PENDING))
    assert [bool(each.caps) for each in over_time(state, busy, (0, 19, 20))] == [False, False, True]


def test_an_outdated_replica_is_retired_when_its_replacement_cannot_start():
    old = running(outdated=True)
    state = full(model("m", old, ReplicaView("next")))
    assert [each.retired for each in over_time(state, {}, (0, 4))] == [[], [old.id]]


def test_a_step_in_the_time_of_day_retires_nothing():
    state = full(model("m", running(outdated=True), ReplicaView("next")))
    evictor = Evictor("me", lambda: 0)
    assert [evictor.decide(state, {}, NOW + s) for s in (0, 3600)] == [NOTHING, NOTHING]
