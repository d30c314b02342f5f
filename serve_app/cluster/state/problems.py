"""The faults that this process carries on past. Each is logged once, and shown while it lasts."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from serve_app.errors import DroverError

logger = logging.getLogger("drover.cluster")
_LASTING_S, _FORGOTTEN_S = 5, 120


@dataclass
class _Problem:
    since: float
    cause: str
    until: float


_current: dict[str, _Problem] = {}
"""By consequence."""


def note(
    consequence: str, cause: str, error: BaseException | None = None, *, for_s: float = math.inf
) -> None:
    """An empty `cause` says that it no longer holds. So does no note within `for_s`."""
    now, known = time.monotonic(), _current.get(consequence)
    if not cause:
        if _current.pop(consequence, None):
            logger.info("No longer so: %s", consequence)
    elif known and now < known.until:
        known.cause, known.until = cause, now + for_s
    else:
        _current[consequence] = _Problem(now, cause, now + for_s)
        logger.warning("%s: %s", consequence, cause, exc_info=error)


@contextmanager
def tolerated(consequence: str) -> Iterator[None]:
    """An error ends only the block. It shows until the block succeeds, or is no longer run."""
    try:
        yield
    except DroverError as error:
        note(consequence, error.message, for_s=_FORGOTTEN_S)
    except Exception as error:
        note(consequence, repr(error), error, for_s=_FORGOTTEN_S)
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
    now, found = time.monotonic(), list(_current.items())  # Other threads change it.
    return tuple(f"{what}: {p.cause}" for what, p in found if p.since + _LASTING_S <= now < p.until)
