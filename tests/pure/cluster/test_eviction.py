from dataclasses import replace

import pytest

from serve_app.cluster.scaling.eviction import Demand, lacks_resources, plan_eviction, to_retire
from serve_app.cluster.state.records import EngineProcess, ReplicaReport
from serve_app.cluster.state.views import (
    ClusterState,
    Node,
    ReplicaView,
    Requirements,
    overbooked,
    unplaceable,
)
from tests.support.evictions import NOW, PENDING, cluster, model, running

WAITING = Demand(in_flight=1, pending_s=0.1)


def evicted(*others, want=None, demand=WAITING, demands=None, **node):
    claimant = want or model("new", PENDING)
    demands = {claimant.name: demand} | (demands or {})
    return plan_eviction(claimant, cluster(claimant, *others, **node), demands, NOW)


def test_the_least_recently_used_idle_model_gives_way_at_once():
    assert evicted(model("a", running(used=900)), model("b", running(used=800))) == {"b": 0}


def test_as_many_give_way_as_it_takes():
    want = model("new", PENDING, need={"CPU": 4})
    assert evicted(model("a", running()), model("b", running()), want=want) == {"a": 0, "b": 0}


def test_nobody_gives_way_when_that_would_not_be_enough():
    want = model("new", PENDING, need={"CPU": 4})
    assert evicted(model("a", running(), min_replicas=1), model("b", running()), want=want) == {}


def test_nobody_gives_way_for_a_replica_whose_process_is_merely_starting():
    assert evicted(model("a", running()), available={"CPU": 0}) == {}


def test_work_outside_drover_is_counted_once_the_start_is_overdue():
    overdue = replace(WAITING, pending_s=11)
    assert evicted(model("a", running()), demand=overdue, available={"CPU": 0}) == {"a": 0}


def test_room_that_is_on_its_way_is_not_taken_twice():
    leaving = ReplicaView("old", stopping=True, node="n")
    assert evicted(model("a", leaving), model("b", running())) == {}


def test_min_replicas_and_foreign_policies_are_respected():
    assert (
        evicted(model("a", running(), min_replicas=1), model("b", running(), evictable=False)) == {}
    )
    assert evicted(model("a", running(), running(), min_replicas=1)) == {"a": 1}


@pytest.mark.parametrize(
    ("waited", "served", "expected"), [(19, 100, {}), (21, 19, {}), (21, 21, {"a": 0})]
)
def test_a_busy_model_drains_after_the_wait_and_a_full_turn(waited, served, expected):
    busy = model("a", running(used=NOW, ready=NOW - served))
    demand = replace(WAITING, pending_s=waited)
    assert evicted(busy, demand=demand, demands={"a": Demand(3)}, total={"CPU": 2}) == expected


def test_a_model_that_is_served_never_takes_from_a_busy_one():
    want, demand = model("new", running(), PENDING), Demand(in_flight=9, pending_s=99)
    assert evicted(model("a", running(used=NOW)), want=want, demand=demand) == {}


def test_a_broken_model_gives_way_even_with_requests():
    broken = model("a", running(used=NOW, state="failed"))
    assert evicted(broken, demands={"a": Demand(1)}, total={"CPU": 2}) == {"a": 0}


def test_a_growing_model_is_kept_from_snatching_the_place():
    growing = model("b", running(used=NOW), PENDING)
    assert evicted(model("a", running()), growing) == {"a": 0, "b": 1}


def test_only_holders_of_what_is_short_give_way():
    want = model("new", PENDING, need={"CPU": 1, "GPU": 1})
    cpu, gpu = model("cpu", running(used=1)), model("gpu", running(used=2), need={"GPU": 1})
    assert evicted(cpu, gpu, want=want, total={"CPU": 8, "GPU": 1}) == {"gpu": 0}


def test_parts_of_two_gpus_are_not_room_for_a_larger_part():
    share = {"need": {"GPU": 0.6}}
    others = model("a", running(used=1), **share), model("b", running(used=2), **share)
    node = {"total": {"GPU": 2}, "available": {"GPU": 0.8}, "want": model("new", PENDING, **share)}
    assert evicted(*others, demand=replace(WAITING, pending_s=11), **node) == {"a": 0}


def test_the_extra_replica_of_an_update_is_not_one_to_spare():
    updating = model("a", running(outdated=True), running(state="failed"), min_replicas=1, target=1)
    assert evicted(updating, model("c", running(used=5)), total={"CPU": 6}) == {"c": 0}


def test_a_load_is_not_undone_because_its_clients_gave_up():
    loading = ReplicaView(
        "r", node="n", report=ReplicaReport(digest="d", state="starting"), age_s=900
    )
    patient = {"total": {"CPU": 2}, "demand": replace(WAITING, pending_s=600)}
    assert evicted(model("a", loading), **patient) == {}
    assert evicted(model("a", replace(loading, age_s=2000)), **patient) == {"a": 0}


def across(*models, nodes="mn"):
    return ClusterState({m.name: m for m in models}, tuple(Node(n, {"CPU": 2}, {}) for n in nodes))


def group(name, *replicas):
    return replace(model(name, *replicas), need=Requirements({"CPU": 2}, nodes=2))


def spanning(**more):
    replica = running("m", **more)
    members = tuple(EngineProcess(node="", node_id=node) for node in "mn")
    return replace(replica, report=replica.report.model_copy(update={"members": members}))


def test_a_group_needs_room_on_all_its_nodes():
    want = group("new", PENDING)
    for idle, expected in (
        (model("a", running()), {"a": 0}),
        (model("a", running(), min_replicas=1), {}),
    ):
        assert plan_eviction(want, across(want, idle), {"new": WAITING}, NOW) == expected


def test_a_group_takes_room_on_all_its_nodes():
    want, idle = model("new", PENDING), group("a", spanning())
    assert plan_eviction(want, across(want, idle), {"new": WAITING}, NOW) == {"a": 0}
    updating = group("a", spanning(outdated=True), PENDING)
    assert to_retire(updating, Demand(pending_s=6), across(updating, nodes="lmn"))
    assert not to_retire(updating, Demand(pending_s=6), across(updating, nodes="klmn"))


def test_minimums_beyond_the_cluster_are_named():
    models = [model(name, min_replicas=1) for name in "abc"]
    assert "need 6 CPU (a 2, b 2, c 2), and the cluster has 4" in overbooked(cluster(*models))
    assert overbooked(cluster(*models[:2])) == ""


def test_who_wants_room():
    assert lacks_resources(model("a", PENDING), WAITING)
    assert lacks_resources(model("a", PENDING, min_replicas=1), Demand())
    assert not lacks_resources(model("a", PENDING), Demand())
    assert not lacks_resources(model("a", running(), PENDING), Demand(in_flight=4))
    assert not lacks_resources(model("a", PENDING, unplaceable="no node"), WAITING)


def test_an_old_replica_retires_only_when_its_replacement_has_no_room():
    updating = model("a", running(outdated=True), PENDING)
    tight, roomy = cluster(updating, total={"CPU": 2}), cluster(updating)
    assert to_retire(updating, Demand(pending_s=6), tight) == updating.replicas[0]
    assert to_retire(updating, Demand(pending_s=1), tight) is None
    assert to_retire(updating, Demand(pending_s=60), roomy) is None
    assert to_retire(updating, Demand(pending_s=200), roomy) == updating.replicas[0]
    really_free = cluster(updating, available={"CPU": 2})
    assert to_retire(updating, Demand(pending_s=200), really_free) is None
    assert to_retire(replace(updating, unplaceable="no node"), Demand(pending_s=99), tight) is None


@pytest.mark.parametrize(
    ("selector", "fits"),
    [("a", True), ("b", False), ("!b", True), ("in(b, a)", True), ("!in(a,b)", False)],
)
def test_label_selectors(selector, fits):
    nodes = (Node("n", {"CPU": 1}, {}, {"zone": "a"}),)
    reason = unplaceable(Requirements({"CPU": 1}, {"zone": selector}), nodes)
    assert (reason == "") if fits else f"no node has 1 CPU and the label zone={selector}" in reason
