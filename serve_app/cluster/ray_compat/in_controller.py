"""Functions that run inside Serve's controller, mostly so that an idle cluster costs little.

They are sent there by value, since Drover may not be installed there, so this imports no Drover.
"""

import asyncio
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import ray

_FASTEST_S, _CHANGING_S, _BUSY_S, _IDLE_S, _SLOWEST_S = 0.03, 0.2, 1.0, 3.0, 6.0
_IDLE_SHARE = 0.003
"""Of a core, for the rounds of an idle controller that has many applications."""
_LOOK_S = 0.5
"""Between two looks for a change from outside, such as a deploy."""
_BUSY_FOR_S = 5


def on_loop(actor: Any, function: Callable[..., object], *arguments: object) -> object:
    """Ray runs `__ray_call__` in a thread beside the actor's event loop. This moves it there."""

    async def call() -> object:
        return function(actor, *arguments)

    worker: Any = ray._private.worker.global_worker
    method = ray._raylet.PythonFunctionDescriptor("", "__ray_call__")  # type: ignore[attr-defined]
    loop, _ = worker.core_worker.get_event_loop(method, "")
    return asyncio.run_coroutine_threadsafe(call(), loop).result()


def config_time(controller: Any) -> float:
    """When the declared config was last deployed."""
    return float(controller._read_config_checkpoint()[0])


def deploy_if_unchanged(controller: Any, config: Any, seen: float) -> bool:
    """Nothing can come between the two steps, since this never yields."""
    if unchanged := config_time(controller) == seen:
        controller.apply_config(config, max(time.time(), math.nextafter(seen, math.inf)))
    return unchanged


def stamp(controller: Any, hurry: bool = False) -> int:
    """Covers what matters in Serve's details, for far less work. `hurry` asks for a round soon."""
    if hurry:
        controller.drover_hurried_at = time.monotonic()
    apps = controller.application_state_manager._application_states
    deployments = controller.deployment_state_manager._deployment_states
    return hash(
        (
            os.getpid(),
            frozenset(controller.cluster_node_info_cache.get_alive_node_ids()),
            *((name, app.status, app.deployment_timestamp) for name, app in apps.items()),
            *(
                (name, each.curr_status_info.status, each.target_num_replicas, _replicas(each))
                for name, each in deployments.items()
            ),
        )
    )


def _replicas(deployment: Any) -> tuple[Any, ...]:
    found = (replica.actor_details for replica in deployment._replicas.get())
    return tuple((each.replica_id, each.state, each.node_id) for each in found)


def _settled(controller: Any) -> bool:
    apps = controller.application_state_manager._application_states.values()
    deployments = controller.deployment_state_manager._deployment_states.values()
    return all(app.status == "RUNNING" for app in apps) and all(
        each.curr_status_info.status == "HEALTHY" for each in deployments
    )


def pause_s(unchanged_s: float, round_s: float, *, settled: bool, busy: bool) -> float:
    """Short after a change, since more steps usually follow, and ever longer without one."""
    idle_s = min(_SLOWEST_S, max(_IDLE_S, round_s / _IDLE_SHARE))
    longest = (_BUSY_S if busy else idle_s) if settled else _CHANGING_S
    return min(longest, max(_FASTEST_S, 4 * round_s, unchanged_s / 5))


def pace(controller: Any) -> None:
    """Has the control loop pause for `pause_s` between its rounds, until the controller ends."""
    run_round = controller.run_control_loop_step
    settings = vars(sys.modules["ray.serve._private.controller"])
    # On another Ray these fail here, before the loop has been changed.
    seen, _ = stamp(controller, hurry=True), _settled(controller)
    changed_at = ran_at = due = time.monotonic()

    async def run_if_due(*arguments: Any) -> None:
        nonlocal seen, changed_at, ran_at, due
        hurried_at = controller.drover_hurried_at
        if time.monotonic() < due and hurried_at < ran_at and _settled(controller):
            return
        began = time.thread_time()
        await run_round(*arguments)
        round_s, ran_at = time.thread_time() - began, time.monotonic()
        if (new := stamp(controller)) != seen:
            seen, changed_at = new, ran_at
        busy = ran_at - hurried_at < _BUSY_FOR_S
        pause = pause_s(ran_at - changed_at, round_s, settled=_settled(controller), busy=busy)
        settings["CONTROL_LOOP_INTERVAL_S"] = min(pause, _LOOK_S)
        due = ran_at + pause - _FASTEST_S

    controller.run_control_loop_step = run_if_due
