"""Holds a flood of calls in the ingress, so that other keys' calls still reach a replica.

A replica shares its slots fairly, but only among the few calls that it has accepted. The rest
wait for it in order of arrival.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from serve_app.api.access.admission import Release, background_limit, capacity, queue_timeout
from serve_app.api.backend import Backend, ModelInfo
from serve_app.engine.calls import SPARE_CALLS, Call, Flow, accepted_calls

WATCH_S = 0.02


class Limits(NamedTuple):
    """This ingress replica's part of a model."""

    slots: int
    calls: float
    """Unlimited unless there are several keys."""
    background: int


def flood_limit(model: ModelInfo, peers: int, elsewhere: int) -> int:
    """Enough calls to make the model scale up, even if they all come through this ingress."""
    target = float(model.config.autoscaling.get("target_ongoing_requests") or 0)
    each = max(accepted_calls(model.slots) - SPARE_CALLS, math.ceil(2 * target))
    total = max(1, model.replicas) * each
    return max(total // peers, total - elsewhere)


def may_pass(
    flow: Flow, passed: Counter[Flow], shares: Mapping[Flow, float], limits: Limits
) -> bool:
    """Whether a flow may send one more call. `shares` has every flow with a call here."""
    has_room = passed.total() < limits.calls
    if flow.background:
        background = sum(count for other, count in passed.items() if other.background)
        # A replica can give batch work its small share only if it has one such call.
        return not background or (has_room and (background < limits.background or not passed[flow]))
    rivals = sum(share for other, share in shares.items() if not other.background)
    return has_room or passed[flow] < limits.slots * shares[flow] / rivals


class Gate:
    def __init__(self, backend: Backend, name: str, shared: Callable[[], bool]) -> None:
        """`shared` says whether several keys exist."""
        self._backend, self._name, self._shared = backend, name, shared
        self._passed: Counter[Flow] = Counter()
        self._held: dict[Flow, deque[asyncio.Future[None]]] = {}
        self._shares: dict[Flow, float] = {}
        self._model: ModelInfo | None = None
        self._watch: asyncio.TimerHandle | None = None

    async def enter(self, model: ModelInfo, call: Call) -> Release:
        flow, self._model = call.flow, model
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        held = self._held.setdefault(flow, deque())
        held.insert(0 if call.resumed else len(held), turn)
        self._shares[flow] = call.share
        self._let_through()
        try:
            if not turn.done():
                async with asyncio.timeout(call.timeout_s):
                    # Shielded, so that a turn is done only if it was given.
                    await asyncio.shield(turn)
        except BaseException as error:
            if turn.done():
                self._leave(flow)
            else:
                held.remove(turn)
                self._forget_if_idle(flow)
            if isinstance(error, TimeoutError):
                raise queue_timeout(model) from None
            raise
        return partial(self._leave, flow)

    def _leave(self, flow: Flow) -> None:
        self._passed[flow] -= 1
        self._forget_if_idle(flow)
        if self._held:
            self._let_through()

    def _forget_if_idle(self, flow: Flow) -> None:
        if not self._held.get(flow):
            self._held.pop(flow, None)
            if not self._passed[flow]:
                del self._passed[flow], self._shares[flow]

    def _let_through(self) -> None:
        passed, shares, limits = self._passed, self._shares, self._limits()
        while ready := [flow for flow in self._held if may_pass(flow, passed, shares, limits)]:
            flow = min(ready, key=lambda flow: passed[flow] / shares[flow])
            passed[flow] += 1
            # It goes to the back, so that flows with equal claims take turns.
            held = self._held.pop(flow)
            held.popleft().set_result(None)
            if held:
                self._held[flow] = held
        if self._held and not self._watch:
            # The back end does not announce new replicas, so look while anything is held.
            self._watch = asyncio.get_running_loop().call_later(WATCH_S, self._look_again)

    def _look_again(self) -> None:
        self._watch = None
        self._let_through()

    def _limits(self) -> Limits:
        model = next((m for m in self._backend.models() if m.name == self._name), self._model)
        assert model
        peers = self._backend.peers()
        calls = flood_limit(model, peers, self._backend.calls_elsewhere(model.name))
        return Limits(
            capacity(model, peers),
            calls if self._shared() else math.inf,
            background_limit(model, peers),
        )
