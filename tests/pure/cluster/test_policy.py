import math

import pytest

from serve_app.cluster.scaling.autoscaling import POLICY, ingress_scaling, model_scaling
from serve_app.cluster.scaling.policy import ScalingDelays, capped
from serve_app.config.model import ModelConfig
from serve_app.errors import ConfigError


def run(target, wishes, idle_s=math.inf):
    """The target after each second, with delays of 2 s up, 5 s down and 10 s to zero."""
    pace, targets = ScalingDelays(2, 5, 10), []
    for now, wanted in enumerate(wishes):
        target = pace.step(now, target, wanted, lambda: idle_s)
        targets.append(target)
    return targets


def test_it_grows_only_under_sustained_overload():
    assert run(1, [3, 3, 1, 3, 3, 3]) == [1, 1, 1, 1, 1, 3]


def test_it_shrinks_to_the_peak_of_the_quiet_spell():
    assert run(4, [1, 1, 3, 1, 1, 1]) == [4, 4, 4, 4, 4, 3]


def test_the_last_replica_has_a_delay_of_its_own():
    targets = run(2, [0] * 18)
    assert (targets.index(1), targets.index(0)) == (5, 16)


def test_requests_too_short_to_be_sampled_keep_the_last_replica():
    assert set(run(1, [0] * 30, idle_s=4)) == {1}


@pytest.mark.parametrize(
    ("cap", "load", "expected"), [(None, 0, 3), (5, 0, 3), (1, 9, 1), (0, 0, 0), (0, 0.1, 1)]
)
def test_a_cap_takes_the_last_replica_only_without_load(cap, load, expected):
    assert capped(3, cap, load) == expected


def scaling(**fields):
    return model_scaling(ModelConfig(source="a/b", slots=8, autoscaling=fields))


def test_defaults_follow_slots_and_the_users_delays_move_into_the_policy():
    config = scaling(min_replicas=0, downscale_delay_s=77)
    assert (config.min_replicas, config.target_ongoing_requests) == (0, 8)
    assert config.downscale_delay_s == config.upscale_delay_s == 0
    assert config.policy.policy_function == POLICY
    assert config.policy.policy_kwargs["delays"] == {
        "upscale_delay_s": 2,
        "downscale_delay_s": 77,
        "downscale_to_zero_delay_s": 77,
    }


def test_a_users_own_policy_keeps_serves_delays():
    own = {"policy_function": "ray.serve.autoscaling_policy:default_autoscaling_policy"}
    assert scaling(policy=own, downscale_delay_s=77).downscale_delay_s == 77


def test_a_high_minimum_lifts_the_default_maximum():
    assert scaling(min_replicas="9").max_replicas == 9
    assert ingress_scaling({"min_replicas": 2}).max_replicas == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_replica": 2}, "did you mean 'max_replicas'"),
        ({"min_replicas": 3, "max_replicas": 2}, "greater than or equal to min_replicas"),
        ({"min_replicas": -1}, "autoscaling.min_replicas"),
        ({"min_replicas": False}, "autoscaling.min_replicas: expected a number"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ConfigError, match=message):
        scaling(**fields)
