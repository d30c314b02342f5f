"""Runs stored work, such as batches, and keeps its lease for as long as that takes."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from serve_app.api.request.periodic import run_with_step
from serve_app.database.rows import Lease
from serve_app.errors import DroverError, StorageDown

if TYPE_CHECKING:
    from serve_app.database.leases import LeasedStore

logger = logging.getLogger("drover.ingress")
POLL_S = 3.0
"""How often to look for work that other ingress replicas have added or left."""
RENEW_S = 1.0
PAUSE_S = 15.0
"""How long work that failed is put aside."""
LONGEST_PAUSE_S = 300.0
"""A key may get more tokens before midnight."""
Work = Callable[[Lease], Coroutine[Any, Any, None]]


async def work_through(store: "LeasedStore", work: Work, at_once: int) -> None:
    """Runs until it is cancelled. What is unfinished then goes back to the store.

    One key never takes all of `at_once`.
    """
    room = asyncio.Semaphore(at_once)
    async with asyncio.TaskGroup() as group:
        while True:
            await room.acquire()
            lease = await _next(store, at_once * 3 // 4)
            task = group.create_task(_hold(store, lease, work))
            task.add_done_callback(lambda _: room.release())
            task.add_done_callback(lambda _: store.added.set())  # Its key may have more waiting.


async def _next(store: "LeasedStore", most_of_one: int) -> Lease:
    while True:
        store.added.clear()
        with suppress(StorageDown):  # The database has logged why.
            if lease := await store.claim(most_of_one):
                return lease
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_S):
                await store.added.wait()


async def _hold(store: "LeasedStore", lease: Lease, work: Work) -> None:
    async def is_lost() -> bool:
        with suppress(StorageDown):
            return not await store.renew(lease)
        return False

    pause_s = 0.0
    try:
        await run_with_step(work(lease), is_lost, RENEW_S)
    except Exception as error:
        explained = isinstance(error, DroverError)
        asked_s = getattr(error, "retry_after_s", None) or 0
        pause_s = min(asked_s, LONGEST_PAUSE_S) if asked_s > 60 else PAUSE_S
        logger.warning("%s is put aside: %s", lease.id, error, exc_info=not explained)
    finally:
        with suppress(StorageDown):
            await store.release(lease, pause_s)
