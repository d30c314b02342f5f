"""Calls to Serve's controller. Those that are not coroutines block."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import ray
from ray import cloudpickle
from ray.serve._private.api import serve_start
from ray.serve.config import gRPCOptions
from ray.serve.context import _get_global_client, _set_global_client
from ray.serve.schema import ServeDeploySchema

from serve_app.cluster.ray_compat import in_controller, proxy_guard, speedups
from serve_app.cluster.ray_compat.in_controller import on_loop

logger = logging.getLogger("drover.scaling")
cloudpickle.register_pickle_by_value(in_controller)
cloudpickle.register_pickle_by_value(proxy_guard)
_START_S = 60


def start(config: ServeDeploySchema) -> None:
    serve_start(
        http_options=config.http_options.model_dump(),
        proxy_location=config.proxy_location,
        grpc_options=gRPCOptions(**config.grpc_options.model_dump()),
        global_logging_config=config.logging_config,
        global_tracing_config=config.tracing_config,
        controller_options=config.controller_options,
    )


def details(timeout_s: float) -> dict[str, Any]:
    """What `serve status` is made from. Empty when Serve is not running on this cluster."""
    if (client := _get_global_client(raise_if_no_controller_running=False)) is None:
        return {}
    return dict(ray.get(client._controller.get_serve_instance_details.remote(), timeout=timeout_s))


def stamp(timeout_s: float, *, hurry: bool) -> int | None:
    """Changes with the state of any application, replica or node. None if that is not known."""
    return cast(int | None, _run_inside(in_controller.stamp, timeout_s, hurry))


def pace() -> None:
    """Has the control loop follow changes. Only for a cluster that is Drover's own."""
    _run_inside(in_controller.pace, _START_S)


def _run_inside(function: Callable[..., object], timeout_s: float, *arguments: object) -> object:
    if speedups.enabled() and (client := _get_global_client(raise_if_no_controller_running=False)):
        with speedups.guarded():
            call = client._controller.__ray_call__.remote(on_loop, function, *arguments)
            return ray.get(call, timeout=timeout_s)
    return None


def guard_proxies(timeout_s: float) -> None:
    _run_inside(proxy_guard.install, timeout_s)


def config_time() -> float:
    """Changes with every deploy. Read it before the config that it is to vouch for."""
    call = _client()._controller.__ray_call__
    return float(ray.get(call.remote(on_loop, in_controller.config_time), timeout=_START_S))


def deploy(config: ServeDeploySchema, seen: float) -> bool:
    """Does nothing, and returns False, if anyone has deployed since `seen`, a `config_time`."""
    call = _client()._controller.__ray_call__
    return bool(ray.get(call.remote(on_loop, in_controller.deploy_if_unchanged, config, seen)))


def forget() -> None:
    """Serve would otherwise go on using this controller after `ray.shutdown`."""
    _set_global_client(None)


async def run_rounds(pauses_s: Iterable[float]) -> None:
    """Has the controller run its control loop after each pause, and not at its own slow pace.

    With no pauses this only connects, which is the slow part of a process's first call.
    """
    if not speedups.enabled():
        return
    try:
        with speedups.guarded():
            client = await asyncio.to_thread(_client)
            for pause_s in pauses_s:
                await asyncio.sleep(pause_s)
                # A round never yields, so two can't overlap. The arguments only time a recovery.
                await client._controller.run_control_loop_step.remote(0, math.inf, 0)
    except Exception as error:
        logger.info("The Serve controller did not run an early round: %r", error)


def _client() -> Any:
    return _get_global_client()
