"""What an ingress replica does beside serving: it polls the cluster, reports, and evicts."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable

from serve_app.cluster.ray_compat import kv
from serve_app.cluster.routing.backend import ServeBackend
from serve_app.cluster.scaling import spare_worker
from serve_app.cluster.scaling.eviction import Demand
from serve_app.cluster.scaling.evictor import Evictor
from serve_app.cluster.state import discovery, gcs_store, problems, records, releases, worker
from serve_app.cluster.state.records import ModelTraffic, Traffic
from serve_app.cluster.state.views import ClusterState
from serve_app.errors import DroverError

logger = logging.getLogger("drover.scaling")
_CALM_S, _CHANGING_S, _URGENT_S = 2.0, 0.5, 0.1


class ControlLoop:
    def __init__(
        self, backend: ServeBackend, replica: str, faults: Callable[[], tuple[str, ...]]
    ) -> None:
        self._backend, self._faults = backend, faults
        self._replica, self._actor = replica, worker.actor_id()
        self._requests: Counter[str] = Counter()
        self._tokens: Counter[str] = Counter()
        self._poller = discovery.Poller()
        self._evictor = Evictor(replica)
        self._published: Traffic | None = None

    def count(self, model: str, generated_tokens: int) -> None:
        self._requests[model] += 1
        self._tokens[model] += generated_tokens

    async def run(self) -> None:
        """When a poll fails, the last known models go on serving."""
        while True:
            hurry = await self._pause()
            with problems.tolerated("Serving the last known models"):
                await self._poll(hurry)

    async def _pause(self) -> bool:
        """Returns whether Serve's controller may have something to do."""
        backend = self._backend
        urgent = any(
            client.view and (client.view.cap or (client.in_flight and not client.view.running))
            for client in backend.clients.values()
        )
        changing = any(
            not view.listed or len(view.running) < len(view.replicas)
            for view in backend.cluster.models.values()
        )
        if urgent:
            await asyncio.sleep(_URGENT_S)
        else:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CHANGING_S if changing else _CALM_S):
                    await backend.outdated.wait()
        busy = any(client.in_flight for client in backend.clients.values())
        hurry = urgent or busy or backend.outdated.is_set()
        backend.outdated.clear()
        return hurry

    async def _poll(self, hurry: bool) -> None:
        cluster = await asyncio.to_thread(self._poller.read, hurry=hurry)
        if not cluster.port:
            raise DroverError("the Serve controller is not running")
        self._backend.update(cluster)
        demands = {n: Demand(c.in_flight, c.last_used) for n, c in self._backend.clients.items()}
        models = {
            name: ModelTraffic(
                in_flight=demand.in_flight,
                requests=self._requests[name],
                generated_tokens=self._tokens[name],
            )
            for name, demand in demands.items()
        }
        traffic = Traffic(
            models=models, actor=self._actor, protocol=releases.PROTOCOL, problems=self._faults()
        )
        if await asyncio.to_thread(self._act, cluster, demands, traffic):
            self._backend.outdated.set()

    def _act(self, cluster: ClusterState, demands: dict[str, Demand], traffic: Traffic) -> bool:
        """Blocks. Returns whether a cap changed, and so whether to poll again at once."""
        if traffic != self._published:
            gcs_store.put(records.TRAFFIC + self._replica, traffic)
            self._published = traffic
        worker.check_disk()
        discovery.clean_up(cluster)
        # A model at zero has no process that could ask for a spare worker itself.
        quiet = not any(demand.in_flight for demand in demands.values())
        if quiet and cluster.can_use_spare(worker.node_id(), spare_worker.own_env()):
            spare_worker.keep_one()

        decided = self._evictor.decide(cluster, demands, time.time())
        for name in decided.lifted:
            kv.remove(records.CAP + name)
        for name, cap in decided.caps.items():
            # Where there was no cap, the first of the ingress replicas to write one prevails.
            lowered = cluster.models[name].cap is not None
            if gcs_store.put(records.CAP + name, cap, overwrite=lowered) or lowered:
                logger.info("%s keeps %d replicas, for %s", name, cap.replicas, cap.claimant)
        for replica in decided.retired:
            kv.put(records.RETIRE + replica, "its replacement has no room to start beside it")
        return bool(decided.lifted or decided.caps)
