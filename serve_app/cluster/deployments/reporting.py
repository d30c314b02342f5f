"""What the ingress gathers for /status and /metrics."""

import asyncio
import logging
import time

import aiohttp
import ray
from yarl import URL

from serve_app.api.status.document import Status
from serve_app.cluster.ray_compat.metrics import exporter_headers
from serve_app.cluster.routing.backend import ServeBackend
from serve_app.cluster.state import problems
from serve_app.cluster.state.status import status_of
from serve_app.cluster.state.views import ModelView
from serve_app.config.model import ModelConfig, Task
from serve_app.errors import DroverError, Unavailable

logger = logging.getLogger("drover.ingress")
_HEADER_WAIT_S = 3
_SCRAPE_S = 8


class StatusReader:
    """A model that has never started has not said what its task is, so its header is read."""

    def __init__(self, backend: ServeBackend) -> None:
        self._backend = backend
        self._tasks: dict[tuple[str, str], asyncio.Task[Task | None]] = {}
        self._one_at_a_time = asyncio.Lock()

    async def read(self) -> Status:
        views = self._backend.cluster.models.values()
        unknown = {(v.name, v.digest): v for v in views if v.at_zero and not v.model.task}
        new = {
            k: asyncio.create_task(self._look(v))
            for k, v in unknown.items()
            if k not in self._tasks
        }
        self._tasks |= new
        if new:
            await asyncio.wait(new.values(), timeout=_HEADER_WAIT_S)
        cluster = self._backend.cluster
        found = {
            name: task.result()
            for name, view in cluster.models.items()
            if (task := self._tasks.get((name, view.digest))) and task.done()
        }
        status = status_of(cluster)
        models = [m.model_copy(update={"task": m.task or found.get(m.name)}) for m in status.models]
        age_s = round(time.monotonic() - self._backend.updated_at, 1)
        # This ingress's own may be what keeps it from publishing them.
        faults = tuple(sorted({*status.problems, *problems.lasting()}))
        return status.model_copy(
            update={"models": tuple(models), "age_s": age_s, "problems": faults}
        )

    async def _look(self, view: ModelView) -> Task | None:
        async with self._one_at_a_time:
            try:
                return await asyncio.to_thread(_task_of, view.config)
            except (DroverError, OSError) as error:
                logger.info("The task of %s is unknown until it starts: %s", view.name, error)
                return None


def _task_of(config: ModelConfig) -> Task:
    from serve_app.store.preview import task_of

    return task_of(config)


async def scrape() -> list[str]:
    """Each node's exporter has the metrics of the processes on that node."""
    nodes = [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]
    timeout = aiohttp.ClientTimeout(total=_SCRAPE_S)

    async def page(host: str, port: int) -> str | None:
        text = None
        with problems.tolerated(f"/metrics lacks the node at {host}"):
            url = URL.build(scheme="http", host=host, port=port, path="/metrics")
            async with session.get(url, raise_for_status=True) as reply:
                text = await reply.text()
        return text

    async with aiohttp.ClientSession(headers=exporter_headers(), timeout=timeout) as session:
        pages = await asyncio.gather(
            *(page(node["NodeManagerAddress"], node["MetricsExportPort"]) for node in nodes)
        )
    if not (answered := [each for each in pages if each is not None]):
        raise Unavailable("No node's exporter answers.", code="metrics_unavailable")
    return answered
