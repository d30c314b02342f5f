from collections import Counter

from serve_app.api.access.gate import Limits, flood_limit, may_pass
from serve_app.engine.calls import Flow
from tests.support.local_api import model

A, B, BATCH = Flow("a", False), Flow("b", False), Flow("a", True)
LIMITS = Limits(slots=4, calls=8, background=6)


def filled(flow, passed, shares):
    """How many calls the flow has at the replicas once it has sent all that it may."""
    passed = Counter(passed)
    while may_pass(flow, passed, shares, LIMITS):
        passed[flow] += 1
    return passed[flow]


def test_a_flood_stops_at_the_limit_and_another_key_still_gets_its_share():
    assert filled(A, {}, {A: 1}) == 8
    assert filled(B, {A: 8}, {A: 1, B: 1}) == 2
    assert filled(B, {A: 8}, {A: 1, B: 3}) == 3
    assert filled(B, {A: 8}, {A: 1000, B: 0.001}) == 1


def test_batch_work_leaves_room_for_others_and_always_has_one_call_at_a_replica():
    shares = {A: 1, BATCH: 1 / 16, Flow("b", True): 1 / 16}
    assert filled(BATCH, {}, shares) == 6
    assert filled(Flow("b", True), {BATCH: 6}, shares) == 1
    assert filled(A, {BATCH: 6}, shares) == 4
    assert filled(BATCH, {A: 8}, shares) == 1


def test_enough_of_a_flood_passes_to_make_the_model_scale_up():
    assert flood_limit(model(slots=4, replicas=1), peers=1, elsewhere=0) == 8
    patient = model(slots=4, replicas=1, autoscaling={"target_ongoing_requests": 8})
    assert flood_limit(patient, peers=1, elsewhere=0) == 16
    large = model(slots=4, replicas=4)
    assert [flood_limit(large, 4, elsewhere) for elsewhere in (0, 3, 24, 99)] == [32, 29, 8, 8]
