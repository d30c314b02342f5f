"""The autoscaling policy of a model: Serve's own rule, plus obeying an eviction at once.

Serve applies its delays to every policy, so they are set to zero there and kept here. Serve
sends this module to its controller by value, since Drover may not be installed there. So it may
use only constants from other modules of Drover, and `kv`, which goes by value too.
"""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle
from ray.serve.config import AutoscalingContext

from serve_app.cluster.ray_compat import kv
from serve_app.cluster.state.records import CAP, REPORT, STARTED

cloudpickle.register_pickle_by_value(kv)


@dataclass
class ScalingDelays:
    """Turns what is wanted at each moment into a target that waits out the delays."""

    upscale_delay_s: float
    downscale_delay_s: float
    downscale_to_zero_delay_s: float
    direction: int = 0
    since: float = 0.0
    peak: int = 0

    def step(self, now: float, target: int, wanted: int, idle_s: Callable[[], float]) -> int:
        direction = (wanted > target) - (wanted < target)
        if direction != self.direction:
            self.direction, self.since, self.peak = direction, now, 0
        self.peak = max(self.peak, wanted)
        waited = now - self.since
        if direction > 0 and waited >= self.upscale_delay_s:
            decided = wanted
        elif direction < 0 and target > 1 and waited >= self.downscale_delay_s:
            decided = max(1, self.peak)
        elif direction < 0 and target == 1:
            # Load is sampled and misses short requests; the replica's idle time does not.
            delay_s = self.downscale_to_zero_delay_s
            decided = 0 if waited >= delay_s and idle_s() >= delay_s else 1
        else:
            decided = target
        if decided != target:
            self.direction = 0
        return decided


def capped(decided: int, cap: int | None, load: float) -> int:
    if cap is None:
        return decided
    # Serve restarts a model at zero that shows any load, and that would undo the eviction.
    return min(decided, max(cap, 1 if load > 0 else 0))


class Policy:
    def __init__(
        self, target: float, gains: list[float], delays: dict[str, Any], follow_slots: bool = False
    ) -> None:
        """With `follow_slots`, the target is the slots that `context: auto` has left a replica."""
        self._target, self._follow_slots = target, follow_slots
        self._up_gain, self._down_gain = gains
        self._delays = ScalingDelays(**delays)
        self._store_failed = False

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        target, load = context.target_num_replicas, context.total_num_requests
        if self._follow_slots and load > 1:
            started = self._record(f"{STARTED}{context.app_name}")
            self._target = started.get("facts", {}).get("slots", self._target)
        change = load / self._target - target
        wanted = math.ceil(target + change * (self._up_gain if change > 0 else self._down_gain))
        if math.ceil(load / self._target) < target:
            wanted = min(wanted, target - 1)
        wanted = max(wanted, context.capacity_adjusted_min_replicas)
        wanted = min(wanted, context.capacity_adjusted_max_replicas)

        now = context.current_time or 0.0
        decided = self._delays.step(now, target, wanted, lambda: self._idle_s(context, now))
        if decided <= context.capacity_adjusted_min_replicas:
            return decided, {}
        cap = self._record(f"{CAP}{context.app_name}")
        return capped(decided, cap.get("replicas"), load), {}

    def _idle_s(self, context: AutoscalingContext, now: float) -> float:
        reports = [self._record(REPORT + r.unique_id) for r in context.running_replicas]
        return min((now - report.get("last_used", 0) for report in reports), default=math.inf)

    def _record(self, key: str) -> dict[str, Any]:
        try:
            text = kv.get(key, timeout_s=0.2)
        except Exception as error:  # The controller's loop must go on while Ray's store is away.
            if not self._store_failed:
                logging.getLogger("ray.serve").warning(
                    "Scaling without Drover's records: %r", error
                )
            self._store_failed = True
            return {}
        self._store_failed = False
        return dict(json.loads(text or "{}"))
