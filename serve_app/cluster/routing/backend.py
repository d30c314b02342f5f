"""The API's back end on Ray Serve."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from serve_app.api.backend import ModelInfo, Reply
from serve_app.cluster import worker
from serve_app.cluster.ray_compat import controller
from serve_app.cluster.routing.model_client import ModelClient
from serve_app.cluster.routing.relay import ReplicaRequest, ReplyMessage
from serve_app.cluster.scaling import spare_worker
from serve_app.cluster.scaling.eviction import Demand
from serve_app.cluster.scaling.evictor import Evictor
from serve_app.cluster.state import discovery, gcs_store
from serve_app.cluster.state.records import ModelTraffic, Traffic
from serve_app.cluster.state.views import ClusterState
from serve_app.engine.calls import Call, Facts
from serve_app.errors import EngineLost, Unavailable

logger = logging.getLogger("drover.ingress")
_CALM_S, _CHANGING_S, _URGENT_S = 2.0, 0.5, 0.1
# From zero, Serve takes one round to decide, one to schedule, and one to start the constructor.
_UNTIL_STARTED_S = (0.005, 0, 0.04, 0.02, 0.02, 0.04, 0.04, 0.08)


class ServeBackend:
    def __init__(self, app: str, replica: str, cluster: ClusterState) -> None:
        self.cluster = ClusterState()
        self._app, self._replica, self._actor = app, replica, worker.actor_id()
        self._lines: dict[str, ModelClient] = {}
        self._models: list[ModelInfo] = []
        self._peers = 1
        self._streams = 0
        self._requests: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()
        self._evictor = Evictor(replica)
        self._published: Traffic | None = None
        self._nudge = asyncio.Event()
        self._hurry: asyncio.Task[None] | None = None
        self._adopt(cluster)

    def models(self) -> Sequence[ModelInfo]:
        return self._models

    def peers(self) -> int:
        return self._peers

    def count(self, model: str, generated_tokens: int) -> None:
        self._requests[model] += 1
        self._tokens[model] += generated_tokens

    async def facts(self, model: str, timeout_s: float) -> Facts:
        line = self._line(model)
        if line.view and line.view.facts:
            return line.view.facts
        deadline = asyncio.get_running_loop().time() + timeout_s
        with line.counted():
            while True:
                self._await_start(line)
                left_s = deadline - asyncio.get_running_loop().time()
                try:
                    assignment = await line.assign("facts", None, left_s)
                    try:
                        facts: Facts = await assignment.next()
                        return facts
                    finally:
                        line.release(assignment)
                except EngineLost:
                    if left_s <= 0:
                        raise
                    await asyncio.sleep(0.2)

    @contextlib.asynccontextmanager
    async def call(
        self, model: str, call: Call, avoid: frozenset[str], taken: Callable[[str], None]
    ) -> AsyncIterator[Reply]:
        line = self._line(model)
        view = line.view
        assert view is not None
        if not view.running:
            self._await_start(line)
        # One event loop relays every stream, so the more there are, the less often each sends.
        window_s = min(0.5, max(0.05, self._streams * 0.001))
        request = ReplicaRequest(
            call, view.config.slots, avoid, self._peers > 1, view.unready, window_s
        )
        timeout_s = view.config.queue_timeout_s if call.timeout_s is None else call.timeout_s
        with line.counted():
            assignment = await line.assign("call", request, timeout_s)
            self._streams += 1
            # A router other than Drover's leaves the envelope as it is.
            by_actor = (r.id for r in view.replicas if r.actor == assignment.actor)
            taken(replica := request.taken_by or next(by_actor, ""))
            try:
                first: ReplyMessage = await assignment.next()
                replica = first.replica
                if first.head is None:
                    raise first.error or EngineLost("the engine ended without a reply")
                head = replace(first.head, queued_s=first.head.queued_s + request.waited_s)
                yield Reply(head, replica, assignment.body(first))
            except EngineLost as lost:
                lost.replica = replica
                self._nudge.set()
                raise
            finally:
                self._streams -= 1
                line.release(assignment)

    def _await_start(self, line: ModelClient) -> None:
        self._nudge.set()
        if line.view and line.view.at_zero and (not self._hurry or self._hurry.done()):
            self._hurry = asyncio.create_task(controller.hurry(_UNTIL_STARTED_S))

    def _line(self, model: str) -> ModelClient:
        line = self._lines.get(model)
        if line is None or line.view is None:
            raise Unavailable(f"the model '{model}' has been removed")
        return line

    async def follow(self) -> None:
        """Keeps up with the cluster. When that fails, the last known models go on serving."""
        complaint = ""
        while True:
            urgent = any(
                line.view and (line.view.cap or (line.in_flight and not line.view.running))
                for line in self._lines.values()
            )
            changing = any(
                not view.listed or len(view.running) < len(view.replicas)
                for view in self.cluster.models.values()
            )
            if urgent:
                await asyncio.sleep(_URGENT_S)
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_CHANGING_S if changing else _CALM_S):
                        await self._nudge.wait()
            self._nudge.clear()
            try:
                await self._refresh()
                complaint = ""
            except Exception as error:
                if repr(error) != complaint:
                    complaint = repr(error)
                    logger.warning("Serving the last known models: %s", complaint)

    async def _refresh(self) -> None:
        cluster = await asyncio.to_thread(discovery.read_state)
        if not cluster.port:
            raise LookupError("the Serve controller is not running")
        self._adopt(cluster)
        demands = {n: Demand(line.in_flight, line.last_used) for n, line in self._lines.items()}
        usage = {
            name: ModelTraffic(
                in_flight=demand.in_flight,
                requests=self._requests[name],
                generated_tokens=self._tokens[name],
            )
            for name, demand in demands.items()
        }
        if await asyncio.to_thread(
            self._act, cluster, demands, Traffic(models=usage, actor=self._actor)
        ):
            self._nudge.set()

    def _act(self, cluster: ClusterState, demands: dict[str, Demand], traffic: Traffic) -> bool:
        if traffic != self._published:
            gcs_store.put(f"traffic/{self._replica}", traffic)
            self._published = traffic
        discovery.clean_up(cluster)
        # A model at zero has no process of its own to ask for one.
        quiet = not any(demand.in_flight for demand in demands.values())
        if quiet and cluster.can_use_spare(worker.node_id(), spare_worker.own_env()):
            spare_worker.keep_one()
        return self._evictor.step(cluster, demands)

    def _adopt(self, cluster: ClusterState) -> None:
        lost = self.cluster.actors - cluster.actors
        self.cluster = cluster
        self._peers = sum(r.running for r in cluster.ingresses.get(self._app, ())) or self._peers
        for name in cluster.models.keys() - self._lines.keys():
            self._lines[name] = ModelClient(cluster.models[name])
        for name, line in list(self._lines.items()):
            line.update(cluster.models.get(name), lost)
            line.connect()
            if line.view is None and not line.in_flight:
                del self._lines[name]
        self._models = [view.model for view in cluster.models.values()]
