"""The API's back end on Ray Serve."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from serve_app.api.backend import ModelInfo, Reply
from serve_app.cluster.ray_compat import controller
from serve_app.cluster.replies.receiver import Receiver
from serve_app.cluster.routing.messages import ReplicaRequest
from serve_app.cluster.routing.model_client import ModelClient, removed
from serve_app.cluster.state.views import ClusterState, ModelView
from serve_app.engine.calls import Call, Facts
from serve_app.errors import EngineLost

logger = logging.getLogger("drover.ingress")
# From zero, Serve takes one round to decide, one to schedule, and one to start the constructor.
_UNTIL_STARTED_S = (0.005, 0, 0.04, 0.02, 0.02, 0.04, 0.04, 0.08)
_WINDOW_S, _MAX_WINDOWS, _STREAMS_PER_WINDOW = 0.05, 6, 50


class ServeBackend:
    def __init__(self, app: str, replica: str, cluster: ClusterState, receiver: Receiver) -> None:
        self.cluster = cluster
        self.clients: dict[str, ModelClient] = {}
        self.outdated = asyncio.Event()
        """Set when a call suggests that the cluster has changed, or is about to."""
        self._app, self._replica, self._receiver = app, replica, receiver
        self._models: list[ModelInfo] = []
        self._peers = 1
        self._streams = 0
        self._early_rounds: asyncio.Task[None] | None = None
        receiver.on_silence = self._leave_silent
        self.update(cluster)

    def update(self, cluster: ClusterState) -> None:
        self.updated_at = time.monotonic()
        lost, self.cluster = self.cluster.actors - cluster.actors, cluster
        self._peers = sum(r.running for r in cluster.ingresses.get(self._app, ())) or self._peers
        for name in cluster.models.keys() - self.clients.keys():
            self.clients[name] = ModelClient(cluster.models[name])
        for name, client in list(self.clients.items()):
            client.update(cluster.models.get(name), lost)
            if client.view is None and not client.in_flight:
                del self.clients[name]
        self._models = [view.model for view in cluster.models.values()]

    def models(self) -> Sequence[ModelInfo]:
        return self._models

    def peers(self) -> int:
        return self._peers

    def calls_elsewhere(self, model: str) -> int:
        others = (each for owner, each in self.cluster.traffic.items() if owner != self._replica)
        return sum(each.models[model].in_flight for each in others if model in each.models)

    async def facts(self, model: str, timeout_s: float) -> Facts:
        client, view = self._find(model)
        if view.facts:
            return view.facts
        self._expect_a_start(view)
        try:
            return await client.facts(timeout_s)
        except EngineLost as lost:
            # No engine has seen the request, so this does not count against it.
            raise EngineLost(lost.message, code="engine_restarting") from lost

    @contextlib.asynccontextmanager
    async def call(
        self, model: str, call: Call, avoid: frozenset[str], taken: Callable[[str], None]
    ) -> AsyncIterator[Reply]:
        client, view = self._find(model)
        if not view.running:
            self._expect_a_start(view)
        timeout_s = view.config.queue_timeout_s if call.timeout_s is None else call.timeout_s
        unread, began = self._receiver.unread_tokens, time.monotonic()
        with self._receiver.expect() as reply:
            request = ReplicaRequest(
                replace(call, window_s=self._window_s(call)),
                began + timeout_s,
                slots=view.model.slots,
                avoid=view.to_avoid(avoid, call.revision),
                several_ingresses=self._peers > 1,
                unready=view.unready,
                unread_tokens={r.id: unread[r.id] for r in view.running if unread.get(r.id)},
                reply_to=self._receiver.address,
                number=reply.number,
            )
            async with client.lease(request, reply, timeout_s) as accepted:
                routing_s = time.monotonic() - began
                by_actor = (r.id for r in view.replicas if r.actor == accepted.actor)
                taken(replica := accepted.replica or next(by_actor, ""))
                self._streams += 1
                try:
                    head = await reply.head()
                    replica = reply.connection.replica if reply.connection else replica
                    yield Reply(replace(head, queued_s=head.queued_s + routing_s), replica, reply)
                except EngineLost as lost:
                    lost.replica = replica
                    self.outdated.set()
                    raise
                finally:
                    self._streams -= 1

    def _leave_silent(self, replica: str) -> None:
        for name, client in self.clients.items():
            if client.view and any(r.id == replica for r in client.view.replicas):
                logger.warning("The node of %s's replica %s has gone silent", name, replica)
                client.leave_silent(replica)

    def _window_s(self, call: Call) -> float:
        """One event loop relays every stream, so the more there are, the less often each sends."""
        windows = _MAX_WINDOWS if call.buffered else 1 + self._streams // _STREAMS_PER_WINDOW
        return _WINDOW_S * min(windows, _MAX_WINDOWS)

    def _find(self, model: str) -> tuple[ModelClient, ModelView]:
        client = self.clients.get(model)
        if client is None or client.view is None:
            raise removed(model)
        return client, client.view

    def _expect_a_start(self, view: ModelView) -> None:
        self.outdated.set()
        if view.at_zero and (not self._early_rounds or self._early_rounds.done()):
            self._early_rounds = asyncio.create_task(controller.run_rounds(_UNTIL_STARTED_S))
