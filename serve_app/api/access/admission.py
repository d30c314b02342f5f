"""How many requests one model may have open. Every ingress replica enforces an equal share."""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice

from serve_app.api.backend import Backend, ModelInfo
from serve_app.errors import TooManyRequests, Unavailable

Release = Callable[[], object]


def capacity(model: ModelInfo, peers: int) -> int:
    # A model at zero is about to have a replica, and `max_queued: 0` must let it start.
    return math.ceil(max(1, model.replicas) * model.slots / peers)


def queue_size(model: ModelInfo, peers: int) -> int:
    return math.ceil(model.config.max_queued / peers)


def background_limit(model: ModelInfo, peers: int) -> int:
    """Enough to keep every slot busy, and few enough that replicas still accept other calls."""
    slots = model.slots
    return max(1, max(1, model.replicas) * (slots + max(1, slots // 2)) // peers)


def may_queue(own: int, free: int) -> bool:
    """Whether a key with `own` requests waiting may take one of the `free` places.

    One key stops at three quarters of what the others left, and never takes the last place.
    """
    return free > 0 and (own == 0 or (free > 1 and own < 3 * free))


class ModelQueue:
    """One model's open requests. Interactive and background work are counted apart."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._interactive: dict[object, str] = {}
        self._background: dict[object, str] = {}

    def __len__(self) -> int:
        return len(self._interactive) + len(self._background)

    def enter(self, model: ModelInfo, key: str, *, background: bool, shared: bool) -> Release:
        """Admit a request, or raise TooManyRequests. `shared` says that other keys exist."""
        peers = self._backend.peers()
        requests = self._background if background else self._interactive
        waiting = len(requests) - (background_limit if background else capacity)(model, peers)
        if waiting >= 0:
            # The newest requests are taken to be the ones that wait.
            newest = islice(reversed(requests.values()), waiting)
            own = sum(name == key for name in newest) if shared else 0
            self._check_space(model, own, queue_size(model, peers) - waiting)
        ticket = object()
        requests[ticket] = key
        return partial(requests.pop, ticket)

    def _check_space(self, model: ModelInfo, own: int, free: int) -> None:
        if may_queue(own, free):
            return
        whose = "This API key has used its share of the" if free > 0 else "There is no room in the"
        raise TooManyRequests(
            f"{whose} queue of model '{model.name}' (max_queued is {model.config.max_queued}). "
            "Try again shortly.",
            code="queue_full",
            retry_after_s=1,
        )


def queue_timeout(model: ModelInfo, cause: str = "") -> Unavailable:
    return Unavailable(
        f"No replica of model '{model.name}' took the request within "
        f"{model.config.queue_timeout_s:g} s (queue_timeout_s). {cause}".strip(),
        code="queue_timeout",
        retry_after_s=5,
    )
