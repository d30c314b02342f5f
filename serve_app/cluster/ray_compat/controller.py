"""Makes Serve's controller act now, where it would wait for its next round."""

import asyncio
import contextlib
import math
from collections.abc import Iterable

from ray.serve.context import _get_global_client


def connect() -> None:
    """Blocks. The first call in a process is slow, so make it before `hurry` is needed."""
    with contextlib.suppress(Exception):
        _get_global_client()


async def hurry(pauses_s: Iterable[float]) -> None:
    """One round after each pause. Should this fail, the controller's own rounds do the same."""
    with contextlib.suppress(Exception):
        for pause_s in pauses_s:
            await asyncio.sleep(pause_s)
            await run_round()


async def run_round() -> None:
    client = await asyncio.to_thread(_get_global_client)
    assert client is not None
    # A round never yields, so it can't overlap another. The arguments only time a recovery.
    await client._controller.run_control_loop_step.remote(0, math.inf, 0)
