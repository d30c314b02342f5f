"""One switch for all that only saves time or CPU, such as preloading and spare workers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import ray

logger = logging.getLogger("drover.scaling")
KNOWN_RAY = "2.61."
_off = False


def enabled() -> bool:
    if not ray.__version__.startswith(KNOWN_RAY):
        _turn_off(f"Drover knows Ray {KNOWN_RAY}x")
    return not _off


@contextmanager
def guarded() -> Iterator[None]:
    """Turns them off if the block finds Ray's private API changed. Other errors pass."""
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        _turn_off(repr(error))


def _turn_off(reason: str) -> None:
    global _off
    if not _off:
        _off = True
        logger.warning(
            "Starts will be slower and idling dearer: Drover's speed-ups are off on Ray %s (%s)",
            ray.__version__,
            reason,
        )
