"""A request's three stages: its key is known, then its model, then it may call an engine."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import orjson

from serve_app.api.access.catalog import check_task
from serve_app.api.access.keys import Key
from serve_app.api.backend import ModelInfo, Reply
from serve_app.api.body import Json
from serve_app.api.request.engine_errors import from_engine, parse_reply
from serve_app.api.request.prefixes import Prefixes
from serve_app.api.request.record import RequestRecord
from serve_app.api.request.retry import RetryPolicy, retried
from serve_app.api.request.revision import RevisionPin
from serve_app.api.request.service import Service
from serve_app.config.ingress import IngressConfig
from serve_app.config.model import Task
from serve_app.engine.calls import Call, Facts
from serve_app.errors import BadRequest, EngineLost, ModelChanged

T = TypeVar("T")

MAX_MODEL_CHANGES = 3
"""How often the calls of one reply are all made again because of an update."""
LONGEST_NAME = 256
"""With `any_model_name`, every chunk of a stream repeats whatever name the client gave."""


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """What a route wants from llama-server."""

    path: str
    body: Json
    slots: int = 1
    prefixes: Prefixes = field(default_factory=Prefixes)
    rereads: bool = False
    """Whether it could be sent again while its prompt is read."""
    continues: bool = False
    """Whether its reply could be continued after a pause."""
    restarts: bool = False
    """Whether its reply could be thrown away and generated again."""


@dataclass(frozen=True)
class ApiRequest:
    """A request whose key is valid and within its limits."""

    service: Service
    key: Key
    record: RequestRecord
    cleanup: ExitStack
    """Closed when the request ends."""
    arrived: float
    ignored: set[str]
    """The fields that are left out, which a header of the reply names."""
    session: str
    """What the client's headers call this conversation, if anything."""

    @property
    def config(self) -> IngressConfig:
        return self.service.config

    def elapsed(self) -> float:
        return time.monotonic() - self.arrived

    def resolve(self, body: Json, task: Task | None) -> "ResolvedRequest":
        """Settle which model serves `body`. This wakes nothing."""
        name = body.get("model")
        if not isinstance(name, str | None):
            raise BadRequest("'model' must be a string.", param="model")
        if name and len(name) > LONGEST_NAME:
            raise BadRequest(f"'model' must have at most {LONGEST_NAME} characters.", param="model")
        catalog = self.service.catalog(self.key)
        model = catalog.choose(name or "", task)
        self.record.model = model.name
        catalog.check_allowed(model)
        check_task(name or model.name, model.task, task)
        return ResolvedRequest(**vars(self), model=model, name=name or model.name, task=task)


@dataclass(frozen=True)
class ResolvedRequest(ApiRequest):
    model: ModelInfo
    name: str
    """The model's name as the client gave it."""
    task: Task | None

    async def admit(self) -> "AdmittedRequest":
        """Take a place in the model's queue, and start the model if it has never run."""
        model, service, began = self.model, self.service, time.monotonic()
        retries = RetryPolicy(model, self.record, model.config.queue_timeout_s)
        queue, shared = service.queue(model.name), service.has_several_keys()
        try:
            leave = queue.enter(
                model, self.key.name, background=self.record.background, shared=shared
            )
            self.cleanup.callback(leave)
            facts = model.facts or await retried(
                retries, lambda: service.backend.facts(model.name, retries.time_left())
            )
        finally:
            self.record.queued_s = time.monotonic() - began
        check_task(self.name, facts.task, self.task)
        return AdmittedRequest(**vars(self), facts=facts, retries=retries)


@dataclass(frozen=True)
class AdmittedRequest(ResolvedRequest):
    facts: Facts
    retries: RetryPolicy
    nested: bool = False
    """It serves a call that is still open, and so has that call's place at the gate."""
    pin: RevisionPin | None = None
    """If set, all its calls are answered by one revision, or raise `ModelChanged`."""

    async def on_one_revision(self, work: Callable[[Self], Awaitable[T]]) -> T:
        """Does work of several calls, and starts it again if an update comes between them."""
        for _ in range(MAX_MODEL_CHANGES):
            with suppress(ModelChanged):
                return await work(replace(self, pin=RevisionPin()))
            self.record.prompt_tokens = 0
            self.retries.renew()
        return await work(replace(self, pin=RevisionPin()))

    @asynccontextmanager
    async def send(
        self, wanted: EngineRequest, *, buffered: bool = False
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """The body of one engine's reply, with no retry. Leaving the context stops the engine."""
        background, service = self.record.background, self.service
        call = Call(
            wanted.path,
            orjson.dumps(wanted.body),
            request_id=self.record.request_id,
            buffered=buffered,
            slots=wanted.slots,
            background=background,
            tenant=self.key.tenant,
            prefixes=wanted.prefixes.digests,
            affinity=wanted.prefixes.keyed(self.session).affinity,
            timeout_s=self.retries.wait_for_slot_s(),
            key=self.key.name,
            weight=self.key.weight,
            streamed=wanted.body.get("stream", False),
            rereads=wanted.rereads,
            continues=wanted.continues and (background or service.has_several_keys()),
            restarts=wanted.restarts and background,
            resumed=self.retries.resuming,
            revision=self.pin.revision if self.pin else "",
            suspected=self.retries.suspected,
        )
        async with self._through_gate(call) as reply:
            self.retries.note_slot()
            self.record.replica = reply.replica
            self.record.queued_s += reply.head.queued_s
            try:
                if reply.head.status != 200:
                    raise from_engine(
                        reply.head.status,
                        await _read(reply.body),
                        self.facts.context,
                        self.model.config,
                    )
                if self.pin:
                    self.pin.check(reply.head.revision)
                yield reply.body
            except EngineLost as error:
                error.replica = reply.replica
                raise

    async def fetch_once(self, wanted: EngineRequest) -> Json:
        if self.pin and not self.pin.revision:
            # If another call settles the revision first, this one can still follow it.
            with suppress(ModelChanged):
                return await self._fetch_json(wanted)
        return await self._fetch_json(wanted)

    async def _fetch_json(self, wanted: EngineRequest) -> Json:
        async with self.send(wanted) as body:
            return parse_reply(await _read(body))

    async def fetch(self, wanted: EngineRequest) -> Json:
        """The JSON reply to a call that generates nothing, from any replica that can give it."""
        reply = await retried(self.retries, lambda: self.fetch_once(wanted))
        self.retries.renew()
        return reply

    @asynccontextmanager
    async def _through_gate(self, call: Call) -> AsyncIterator[Reply]:
        model, service = self.model, self.service
        with ExitStack() as place:
            if call.slots and not self.nested and (call.background or service.has_several_keys()):
                began = time.monotonic()
                try:
                    place.callback(await service.gate(model.name).enter(model, call))
                finally:
                    self.record.queued_s += time.monotonic() - began
                call = replace(call, timeout_s=self.retries.wait_for_slot_s())
            avoid = self.retries.avoid
            async with service.backend.call(model.name, call, avoid, self._taken) as reply:
                yield reply

    def _taken(self, replica: str) -> None:
        # Keep-alive comments send a stream's headers while a long prompt is still being read.
        self.record.replica = replica


async def _read(body: AsyncIterator[bytes]) -> bytes:
    return b"".join([chunk async for chunk in body])
