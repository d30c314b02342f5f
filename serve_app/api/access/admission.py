"""How many requests one model may have open. Every ingress replica enforces an equal share."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice

from serve_app.api.backend import Backend, ModelInfo
from serve_app.errors import TooManyRequests, Unavailable

Release = Callable[[], object]
WATCH_S = 0.02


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

    def __init__(self, backend: Backend, name: str) -> None:
        self._backend = backend
        self._name = name
        self._interactive: dict[object, str] = {}
        self._background = 0
        self._held: deque[tuple[asyncio.Future[None], str]] = deque()
        self._limit = 1
        self._watch: asyncio.TimerHandle | None = None

    def enter(self, model: ModelInfo, key: str, *, shared: bool) -> Release:
        """Admit an interactive request. `shared` says that other keys exist."""
        peers = self._backend.peers()
        waiting = len(self._interactive) - capacity(model, peers)
        if waiting >= 0:
            # Slots go in order of arrival, so the newest requests are the ones that wait.
            newest = islice(reversed(self._interactive.values()), waiting)
            own = sum(name == key for name in newest) if shared else 0
            self._check_space(model, own, queue_size(model, peers) - waiting)
        ticket = object()
        self._interactive[ticket] = key
        return partial(self._interactive.pop, ticket)

    async def enter_background(self, model: ModelInfo, key: str, *, shared: bool) -> Release:
        """Admit a background request, holding it here while the back end has enough of them."""
        self._let_through()
        if self._background < self._limit:
            self._background += 1
            return self._leave_background
        size = queue_size(model, self._backend.peers())
        own = sum(name == key for _, name in self._held) if shared else 0
        self._check_space(model, own, size - len(self._held))
        await self._hold(model, key)
        return self._leave_background

    async def _hold(self, model: ModelInfo, key: str) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._held.append((turn, key))
        self._let_through()
        try:
            async with asyncio.timeout(model.config.queue_timeout_s):
                await turn
        except BaseException as error:
            if turn.done() and not turn.cancelled():
                self._leave_background()
            elif (turn, key) in self._held:
                self._held.remove((turn, key))
            if isinstance(error, TimeoutError):
                raise queue_timeout(model) from None
            raise

    def _leave_background(self) -> None:
        self._background -= 1
        self._let_through()

    def _let_through(self) -> None:
        for model in self._backend.models():
            if model.name == self._name:
                self._limit = background_limit(model, self._backend.peers())
        while self._held and self._background < self._limit:
            turn, _ = self._held.popleft()
            if not turn.done():
                self._background += 1
                turn.set_result(None)
        if self._held and not self._watch:
            # The back end does not announce new replicas, so look while anything is held.
            self._watch = asyncio.get_running_loop().call_later(WATCH_S, self._look_again)

    def _look_again(self) -> None:
        self._watch = None
        self._let_through()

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
