"""Calls through a Serve handle, and the hooks of the router that places them."""

import asyncio
import contextlib
import contextvars
import os
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import grpc
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _set_request_context
from ray.serve.exceptions import RayServeException
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from serve_app.cluster.ray_compat import speedups
from serve_app.cluster.ray_compat.start_worker import NO_GRPC_PROXY

LOSSES = (RayError, RayServeException, grpc.RpcError, StopAsyncIteration)
"""What a call raises when its replica has gone."""

# A config can replace the runtime environment that has this too.
os.environ.update(NO_GRPC_PROXY)

# Serve tells only the router which replica took a call.
_replica_of: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
# All the handles of one deployment share the object that reports their load.
_resting: WeakSet[Any] = WeakSet()


class AcceptedCall:
    """A streaming call that a replica has accepted."""

    def __init__(self, result: Any) -> None:
        self.next = result.__anext__
        self.cancel = result.cancel
        self.replica = _replica_of.pop(result, "")
        """Empty under a router other than Drover's."""
        # Only gRPC results name their actor, and only they can outlive a vanished node.
        actor = getattr(result, "_actor_id", None)
        self.actor: str | None = actor.hex() if actor else None


class ReplicaHandle:
    """One streaming method of a model's `Replica` deployment."""

    def __init__(self, app: str, method: str, *, by_reference: bool) -> None:
        """`by_reference` sends calls through Ray's object store, and not over gRPC."""
        handle: Any = serve.get_deployment_handle("Replica", app, _check_exists=False)
        if not handle.is_initialized:
            handle._init(_run_router_in_separate_loop=False)
        self._handle = handle.options(
            method_name=method,
            stream=True,
            _by_reference=by_reference,
            request_serialization="pickle",
            response_serialization="pickle",
        )

    def rest(self, idle_s: float) -> None:
        """Stops reporting to Serve's autoscaler, if that has been told of the end of the load.

        Each handle would otherwise report its zero several times a second, for ever.
        """
        if not speedups.enabled():
            return
        with speedups.guarded():
            metrics = self._metrics()
            scaling = metrics.autoscaling_config
            if scaling and idle_s > scaling.look_back_period_s + 2 * scaling.metrics_interval_s:
                _resting.add(metrics)
                metrics.metrics_pusher.stop_tasks()
                if metrics._cached_metrics_task:
                    metrics._cached_metrics_task.cancel()
                    metrics._report_cached_metrics()
                    metrics._cached_metrics_task = None

    def _wake(self) -> None:
        _resting.discard(metrics := self._metrics())
        metrics.update_deployment_config(metrics._deployment_config, curr_num_replicas=1)
        if metrics._cached_metrics_enabled and not metrics._cached_metrics_task:
            reporting = metrics._report_cached_metrics_forever()
            metrics._cached_metrics_task = asyncio.create_task(reporting)

    def distrust(self, replica: str) -> None:
        """Has the router pass over this replica until it answers again."""
        router = self._handle._router._asyncio_router.request_router
        for found in router.curr_replicas if router else ():
            if found.unique_id == replica:
                router.on_replica_actor_unavailable(found)

    def _metrics(self) -> Any:
        return self._handle._router._asyncio_router._metrics_manager

    async def call(self, argument: object, request_id: str) -> AcceptedCall:
        """Waits until a replica accepts."""
        if _resting and self._metrics() in _resting:
            self._wake()

        def send() -> Any:
            # Serve's router confuses two waiting calls that share one request context.
            _set_request_context(request_id=request_id)
            return self._handle.remote(argument)

        routing: asyncio.Future[Any] = contextvars.Context().run(send)._replica_result_future
        try:
            return AcceptedCall(await routing)
        except asyncio.CancelledError:
            if routing.done() and not routing.cancelled() and routing.exception() is None:
                routing.result().cancel()
            raise


class BaseRouter(RequestRouter):
    """Serve's router, able to probe replicas, and woken as soon as one has capacity."""

    def initialize_state(self, **kwargs: Any) -> None:
        self._capacity_changed = asyncio.Event()

    async def probe(self, replicas: list[RunningReplica], patience: int) -> list[int | None]:
        """Each replica's load, or None with no answer. Each step of patience doubles the wait."""
        return [load for _, load in await self._probe_queue_lens(replicas, patience)]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        _replica_of[result] = replica_id.unique_id

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._capacity_changed.set()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._capacity_changed.set()

    async def _backoff(self, attempt: int) -> None:
        self._capacity_changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._compute_backoff_s(attempt)):
                await self._capacity_changed.wait()
