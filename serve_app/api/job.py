"""One request, from its key to its Record: which model, when, and on which replica."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import orjson

from serve_app.api import faults
from serve_app.api.access import catalog
from serve_app.api.access.admission import Gate, queue_timeout
from serve_app.api.access.keys import Key, Keyring
from serve_app.api.backend import Backend, ModelInfo, Reply
from serve_app.api.generation.prefixes import Prefixes
from serve_app.api.http.body import Json
from serve_app.api.record import RequestRecord
from serve_app.config.ingress import IngressConfig
from serve_app.config.model import Task
from serve_app.engine.calls import Call, Facts
from serve_app.errors import BadRequest, DroverError, EngineLost

MAX_LOSSES_IN_A_ROW = 3
"""Engines lost under one request with no token gained."""
MAX_LOSSES = 5
PAUSES_S = (0.01, 0.025, 0.05, 0.1, 0.2)
DYING_S = 0.1
"""How long a killed engine's socket may still accept connections."""
LONGEST_NAME = 256
"""With `any_model_name`, every chunk of a stream repeats whatever name the client gave."""


@dataclass(frozen=True, slots=True)
class Order:
    """What a route wants from an engine."""

    path: str
    body: Json
    slots: int = 1
    prefixes: Prefixes = field(default_factory=Prefixes)


class Job:
    model: ModelInfo
    """Set by `choose`."""
    name: str
    """The model's name as the client gave it. Set by `choose`."""
    facts: Facts
    """Set by `start`."""

    def __init__(
        self,
        config: IngressConfig,
        backend: Backend,
        keys: Keyring,
        gate_for: Callable[[str], Gate],
        record: RequestRecord,
    ) -> None:
        self.config = config
        self.record = record
        self.key = Key()
        self.held = ExitStack()
        """Whatever is given back when the request ends."""
        self._backend = backend
        self._keys = keys
        self._gate_for = gate_for
        self._arrived = time.monotonic()
        self._task: Task | None = None
        self._deadline: float | None = None
        self._avoid: frozenset[str] = frozenset()
        self._replica = self._lost = ""
        self._lost_at = 0.0
        self._fruitless = self._pauses = 0

    def elapsed(self) -> float:
        return time.monotonic() - self._arrived

    def choose(self, body: Json, task: Task | None) -> None:
        """Settle which model serves `body`. This wakes nothing."""
        name = body.get("model")
        if not isinstance(name, str | None):
            raise BadRequest("'model' must be a string.", param="model")
        if name and len(name) > LONGEST_NAME:
            raise BadRequest(f"'model' must have at most {LONGEST_NAME} characters.", param="model")
        self.model = catalog.choose(self._backend.models(), name or "", self.key, self.config, task)
        self.name = name or self.model.name
        self.record.model = self.model.name
        self._task = task
        catalog.check_allowed(self.model, self.key)
        catalog.check_task(self.name, catalog.task_of(self.model), task)

    async def start(self) -> Facts:
        """Take a place in the model's queue, and start the model if it has never run."""
        if self._deadline is not None:
            return self.facts
        model, began = self.model, time.monotonic()
        self._deadline = began + model.config.queue_timeout_s
        gate, shared = self._gate_for(model.name), len(self._keys) > 1
        try:
            if self.record.background:
                leave = await gate.enter_background(model, self.key.name, shared=shared)
            else:
                leave = gate.enter(model, self.key.name, shared=shared)
            self.held.callback(leave)
            self.facts = model.facts or await self._backend.facts(model.name, self._time_left())
        finally:
            self.record.queued_s += time.monotonic() - began
        catalog.check_task(self.name, self.facts.task, self._task)
        return self.facts

    def call(self, order: Order) -> AbstractAsyncContextManager[Reply]:
        """One attempt. Pass its reply to `accept`, and an EngineLost to `recover`."""
        if self.model.config.speculates and (
            order.body.get("logprobs") or order.body.get("n_probs")
        ):
            raise BadRequest(
                f"'{self.name}' uses speculative decoding, with which the engine gives no "
                "log-probabilities for most tokens. Leave them out, or use a model without it.",
                code="unsupported_parameter",
                param="logprobs",
            )
        self._replica = ""
        call = Call(
            order.path,
            orjson.dumps(order.body),
            request_id=self.record.request_id,
            stream=bool(order.body.get("stream")),
            slots=order.slots,
            background=self.record.background,
            tenant=self.key.tenant,
            prefixes=order.prefixes.digests,
            affinity=order.prefixes.affinity,
            timeout_s=self._time_left(),
        )
        return self._backend.call(self.model.name, call, self._avoid, self._taken)

    def _taken(self, replica: str) -> None:
        # Keep-alive comments send a stream's headers while a long prompt is still being read.
        self.record.replica = replica

    async def accept(self, reply: Reply) -> None:
        self._replica = self.record.replica = reply.replica
        self.record.queued_s += reply.head.queued_s
        if reply.head.status != 200:
            raise faults.from_engine(reply.head.status, await _read(reply), self.facts.context)

    async def recover(self, error: EngineLost, *, progressed: bool = False) -> None:
        """Get ready for another attempt, or raise if there should be none."""
        now, replica = time.monotonic(), self._replica or error.replica
        if replica:
            self._avoid |= {replica}
        timeout_s = self.model.config.queue_timeout_s
        same_death = replica == self._lost and now - self._lost_at < DYING_S
        if not progressed and (error.code == "engine_restarting" or (replica and same_death)):
            # It reached no live engine, so it can't have harmed one.
            pause = PAUSES_S[min(self._pauses, len(PAUSES_S) - 1)]
            if self._time_left() <= pause:
                raise queue_timeout(self.model.name, timeout_s, error.message)
            self._pauses += 1
            self.record.queued_s += pause
            await asyncio.sleep(pause)
            return
        self._fruitless = 0 if progressed else self._fruitless + 1
        losses = self.record.failovers + 1
        if self._fruitless >= MAX_LOSSES_IN_A_ROW or losses >= MAX_LOSSES:
            raise EngineLost(
                f"{losses} engines were lost under this request, so it is not tried again: it may "
                f"be what crashes them. The last cause: {error.message}",
                code=faults.GAVE_UP,
            )
        self.record.failovers = losses
        self._lost, self._lost_at = replica, now
        self.renew()

    def renew(self) -> None:
        """Give the next attempt a whole `queue_timeout_s`, since this one did get a slot."""
        self._deadline, self._pauses = time.monotonic() + self.model.config.queue_timeout_s, 0

    async def fetch(self, order: Order) -> Any:
        """The engine's whole JSON reply, from whichever replica lives to give it."""
        while True:
            try:
                async with self.call(order) as reply:
                    await self.accept(reply)
                    return parse_reply(await _read(reply))
            except EngineLost as error:
                await self.recover(error)

    def _time_left(self) -> float:
        return max(0.001, (self._deadline or 0) - time.monotonic())


def parse_reply(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    try:
        # A model can end in the middle of a character.
        return orjson.loads(data.decode(errors="replace"))
    except orjson.JSONDecodeError:
        raise DroverError("The engine's reply is not JSON.", code="engine_error") from None


async def _read(reply: Reply) -> bytes:
    return b"".join([chunk async for chunk in reply.body])
