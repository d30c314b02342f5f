"""Drover's autoscaling defaults, with the user's own Serve fields over them."""

import warnings
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from ray.serve.config import AutoscalingConfig

from serve_app.cluster.state.records import POLICY
from serve_app.config.model import ModelConfig
from serve_app.config.settings import dotted, problems, unknown_key
from serve_app.errors import ConfigError

_QUICK = {"metrics_interval_s": 1.0, "look_back_period_s": 3.0}
# A model's last replica can be evicted only once its measured load is zero, so it measures faster.
_QUICKER = {"metrics_interval_s": 0.2, "look_back_period_s": 0.4}


def model_scaling(config: ModelConfig) -> AutoscalingConfig:
    given = config.autoscaling
    lowest = _checked({"min_replicas": given.get("min_replicas", 1), "max_replicas": 2**31})
    defaults = {
        "max_replicas": max(4, lowest.min_replicas),
        "target_ongoing_requests": config.slots,
        "upscale_delay_s": 2,
        "downscale_delay_s": 30,
        **(_QUICK if lowest.min_replicas else _QUICKER),
    }
    if "downscale_delay_s" not in given:
        defaults["downscale_to_zero_delay_s"] = 300 + (config.sleep_after_s or 0)
    asked = _checked(defaults | given)
    if "policy" in given:
        return asked

    to_zero = asked.downscale_to_zero_delay_s
    delays = {
        "upscale_delay_s": asked.upscale_delay_s,
        "downscale_delay_s": asked.downscale_delay_s,
        "downscale_to_zero_delay_s": asked.downscale_delay_s if to_zero is None else to_zero,
    }
    policy = {
        "target": asked.target_ongoing_requests,
        "gains": [asked.get_upscaling_factor(), asked.get_downscaling_factor()],
        "delays": delays,
    }
    if config.slots_may_fall and "target_ongoing_requests" not in given:
        policy["follow_slots"] = True
    moved = dict.fromkeys(delays, 0) | {"upscaling_factor": 1, "downscaling_factor": 1}
    ours = {"policy": {"policy_function": POLICY, "policy_kwargs": policy}}
    return _checked(defaults | given | moved | ours)


def ingress_scaling(given: Mapping[str, Any]) -> AutoscalingConfig | None:
    if not given:
        return None
    lowest = _checked({"min_replicas": given.get("min_replicas", 1), "max_replicas": 2**31})
    defaults = {
        "max_replicas": max(1, lowest.min_replicas),
        "target_ongoing_requests": 200,
        "upscale_delay_s": 5,
        "downscale_delay_s": 120,
        **_QUICK,
    }
    return _checked(defaults | dict(given))


def _checked(fields: Mapping[str, Any]) -> AutoscalingConfig:
    known = AutoscalingConfig.model_fields
    for key in fields.keys() - known.keys():
        raise ConfigError(f"autoscaling.{key}: {unknown_key(key, known)}")
    for key in (key for key, value in fields.items() if isinstance(value, bool)):
        raise ConfigError(f"autoscaling.{key}: expected a number, not true or false")
    try:
        with warnings.catch_warnings():
            # `metrics_interval_s` is deprecated, but what replaces it is not read yet.
            warnings.simplefilter("ignore", DeprecationWarning)
            return AutoscalingConfig(**fields)
    except ValidationError as error:
        found = problems(AutoscalingConfig, error)
        lines = [f"{dotted(('autoscaling', *path))}: {text}" for path, text in found]
        raise ConfigError("\n".join(lines)) from None
    except ImportError as error:
        raise ConfigError(f"autoscaling.policy: {error}") from None
