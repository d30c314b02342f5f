"""Replaces a dead proxy at once. Serve itself takes three health checks, ten seconds apart.

It runs in Serve's controller and proxies. It goes there by value, with what it imports.
"""

import asyncio
import contextlib
import logging
import shutil
import time
from pathlib import Path
from typing import Any

from serve_app.cluster.ray_compat.in_controller import on_loop

_LOOK_S = 0.5


def install(controller: Any) -> None:
    """Does nothing more if it has run in this controller before."""
    if not hasattr(controller, "drover_proxy_guard"):
        look = _replace_dead_actors(controller)
        controller.drover_proxy_guard = asyncio.create_task(_repeat(look))


async def _repeat(look: Any) -> None:
    while True:
        await asyncio.sleep(_LOOK_S)
        try:
            await look()
        except Exception:
            logging.getLogger("ray.serve").exception("Drover could not replace a dead proxy")
            await asyncio.sleep(10)


def _replace_dead_actors(controller: Any) -> Any:
    from ray.core.generated import gcs_pb2
    from ray.serve.schema import ProxyStatus

    dead = gcs_pb2.ActorTableData.DEAD  # type: ignore[attr-defined]
    guarded: set[str] = set()

    async def look() -> None:
        proxies = list(controller.proxy_state_manager._proxy_states.values())
        for proxy in proxies:
            healthy = proxy.status == ProxyStatus.HEALTHY
            if healthy and proxy.actor_handle._get_local_state() == dead:
                healthy = False
                proxy._set_status(ProxyStatus.UNHEALTHY)
            if not healthy:
                controller.drover_hurried_at = time.monotonic()  # For a loop that has been slowed.
            elif proxy.actor_id not in guarded:
                call = proxy.actor_handle.__ray_call__.remote(on_loop, _keep_haproxy_running)
                with contextlib.suppress(TimeoutError):  # Its node is silent. The next look asks.
                    await asyncio.wait_for(call, 1)
                    guarded.add(proxy.actor_id)

    return look


def _keep_haproxy_running(manager: Any) -> None:
    async def look() -> None:
        haproxy = manager._haproxy
        async with manager._reload_lock:
            if haproxy._proc and (code := haproxy._proc.returncode) is not None:
                logging.getLogger("ray.serve").error("HAProxy ended with %s; starting it", code)
                haproxy._retire_log_files(haproxy._proc)
                # Serve's own start writes the config first, which a full disk would truncate.
                if shutil.disk_usage(Path(haproxy.config_file_path).parent).free:
                    await haproxy.start()
                else:
                    haproxy._proc = await haproxy._start_and_wait_for_haproxy()
        # Serve gives up on a reload after three tries, as on a disk that was full.
        update = manager._coalesce_task
        behind = manager._applied_target_groups_version != manager._target_groups_version
        if behind and update and update.done():
            manager._schedule_haproxy_update()
            await asyncio.sleep(2)

    if hasattr(manager, "_haproxy") and not hasattr(manager, "drover_guard"):
        manager.drover_guard = asyncio.create_task(_repeat(look))
