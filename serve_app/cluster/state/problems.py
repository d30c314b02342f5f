"""The faults that this process carries on past. Each is logged once, and shown while it lasts."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from serve_app.errors import DroverError

logger = logging.getLogger("drover.cluster")
_LASTING_S = 5
_current: dict[str, tuple[float, str]] = {}
"""For each consequence, since when it has held, and its latest cause."""


def note(consequence: str, cause: str, error: BaseException | None = None) -> None:
    """An empty `cause` says that it no longer holds."""
    since, known = _current.get(consequence, (time.monotonic(), ""))
    if cause:
        _current[consequence] = since, cause
        if not known:
            logger.warning("%s: %s", consequence, cause, exc_info=error)
    elif _current.pop(consequence, None):
        logger.info("No longer so: %s", consequence)


@contextmanager
def tolerated(consequence: str) -> Iterator[None]:
    """For work that is done again and again. An error ends only the block."""
    try:
        yield
    except DroverError as error:
        note(consequence, error.message)
    except Exception as error:
        note(consequence, repr(error), error)
    else:
        note(consequence, "")


def background(work: Coroutine[Any, Any, None], consequence: str) -> asyncio.Task[None]:
    """A task whose failure would otherwise go unseen, since nothing awaits it."""

    def ended(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            note(consequence, repr(error), error)

    task = asyncio.create_task(work)
    task.add_done_callback(ended)
    return task


def lasting() -> tuple[str, ...]:
    before = time.monotonic() - _LASTING_S
    found = list(_current.items())  # Other threads change it.
    return tuple(f"{what}: {cause}" for what, (since, cause) in found if since <= before)
