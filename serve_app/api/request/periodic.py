"""Long work, with a step that is repeated beside it, such as saving what it has done."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def run_with_step(
    work: Coroutine[Any, Any, None], step: Callable[[], Awaitable[T]], every_s: float
) -> T | None:
    """Returns None when `work` ends. A step that returns a true value stops it, and gives that."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=every_s))[0]:
            if reason := await step():
                return reason
        task.result()
        return None
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
