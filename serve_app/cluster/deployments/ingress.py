"""The `Ingress` deployment: the HTTP API, over the models of this cluster."""

import asyncio
import ctypes
import logging
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import orjson
from ray import serve
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.api.app import PROTOCOLS, create_app, working
from serve_app.api.request.record import RequestRecord
from serve_app.api.request.service import Service
from serve_app.api.status.routes import status_routes
from serve_app.batch.stored import with_batches
from serve_app.cluster.deployments.control_loop import ControlLoop
from serve_app.cluster.deployments.editor import ClusterEditor
from serve_app.cluster.deployments.metrics import RequestMetrics
from serve_app.cluster.deployments.reporting import StatusReader, scrape
from serve_app.cluster.ray_compat import proxy
from serve_app.cluster.replies.receiver import Receiver
from serve_app.cluster.routing.backend import ServeBackend
from serve_app.cluster.state import discovery, gcs_store, problems, releases, worker
from serve_app.cluster.state.listening import why_unreachable
from serve_app.compat.routes import with_compat
from serve_app.config.ingress import IngressConfig
from serve_app.errors import ConfigError

logger = logging.getLogger("drover.requests")
_TRIM_EVERY_S = 15


class Ingress:
    async def __init__(self, args: dict[str, Any]) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        worker.attach_logging(context.replica_tag)
        await asyncio.to_thread(releases.check_replicas)
        cluster = await asyncio.to_thread(discovery.read_state, 30)
        config = IngressConfig.parse(args)
        unreachable = partial(why_unreachable, on_any_node=bool(config.autoscaling))
        if reason := proxy.is_haproxy() and unreachable(cluster):
            raise ConfigError(reason)
        receiver = Receiver(worker.node_address())
        self._replies = await receiver.serve()
        self._backend = ServeBackend(context.app_name, context.replica_tag, cluster, receiver)
        self._metrics = RequestMetrics()
        self._app = create_app(
            config,
            self._backend,
            host=cluster.host,
            observe=self._observe,
            protocols=with_batches(with_compat(PROTOCOLS)),
            editor=ClusterEditor(self._backend),
            local_secret=await asyncio.to_thread(gcs_store.local_secret),
        )
        service: Service = self._app.state.service

        def faults() -> tuple[str, ...]:
            # A node that joins later can have the effect too.
            reason = unreachable(self._backend.cluster) if proxy.is_haproxy() else ""
            problems.note("Some requests can't reach the ingress", reason)
            return (*service.problems(), *problems.lasting())

        self._control = ControlLoop(self._backend, context.replica_tag, faults)
        for model in cluster.models:
            self._metrics.announce(model)
        self._app.router.routes += status_routes(service, StatusReader(self._backend).read, scrape)
        self._tasks = [
            problems.background(self._control.run(), "The ingress no longer follows the cluster"),
            problems.background(_trim_heap(), "The ingress no longer hands back memory"),
        ]
        self._working = AsyncExitStack()
        await self._working.enter_async_context(working(self._app))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _one_request_id(self._app)

    def reconfigure(self, config: object) -> None:
        """Serve requires this of a deployment with a `user_config`, which marks it as ours."""

    def _observe(self, record: RequestRecord) -> None:
        self._control.count(record.model, record.generated_tokens)
        self._metrics.observe(record)
        logger.info(orjson.dumps(record).decode(), extra={"model": record.model})

    async def __del__(self) -> None:
        await self._working.aclose()
        self._replies.close()
        for task in self._tasks:
            task.cancel()


async def _trim_heap() -> None:
    """glibc keeps what each of Ray's many threads has freed, which looks like a slow leak."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await asyncio.sleep(_TRIM_EVERY_S)
        await asyncio.to_thread(trim, 0)


def _one_request_id(app: ASGIApp) -> ASGIApp:
    """Serve's own server adds this header to each reply, and clients would join the two."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [h for h in message["headers"] if h[0] != b"x-request-id"]
            await send(message)

        await app(scope, receive, send_without_id)

    return wrapped
