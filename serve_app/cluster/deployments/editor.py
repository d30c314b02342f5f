"""The ingress's `ModelEditor`. It makes the same edits as `drover add` and `drover rm`."""

import asyncio
import logging
import queue
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from serve_app.api.backend import PullProgress
from serve_app.cluster.routing.backend import ServeBackend
from serve_app.cluster.state import worker
from serve_app.cluster.state.serve_details import cause
from serve_app.errors import DroverError, ModelError

if TYPE_CHECKING:
    from serve_app.cluster.planning.new_model import Server

logger = logging.getLogger("drover.ingress")
_LISTED_S = 30
Step = PullProgress | DroverError | tuple[str, dict[str, Any]]


def _prepare(source: str, server: "Server") -> Iterator[Step]:
    """Runs as a task, since a conversion would take the ingress's CPU time and memory."""
    from serve_app.cluster.planning.new_model import new_model

    steps: queue.SimpleQueue[PullProgress | None] = queue.SimpleQueue()

    def tell(*progress: Any) -> None:
        steps.put(PullProgress(*progress))

    made = ThreadPoolExecutor(1).submit(new_model, source, server, tell, progress=tell)
    made.add_done_callback(lambda _: steps.put(None))
    while step := steps.get():
        yield step
    try:
        yield made.result()
    except DroverError as error:
        yield error


class ClusterEditor:
    """It imports what it needs when it is first used, which most ingresses never do."""

    def __init__(self, backend: ServeBackend) -> None:
        self._backend = backend

    async def add(self, source: str, alias: str) -> AsyncGenerator[PullProgress, None]:
        edits = await asyncio.to_thread(_edits)
        server = await asyncio.to_thread(edits.server)
        if name := server.find(source):
            yield PullProgress(f"using {name}, which has this source")
            return
        here = NodeAffinitySchedulingStrategy(worker.node_id(), soft=False)
        task = ray.remote(_prepare).options(num_cpus=0, max_retries=0, scheduling_strategy=here)
        steps: Any = task.remote(source, server)
        try:
            async for reference in steps:
                if isinstance(step := await reference, DroverError):
                    raise step
                if isinstance(step, PullProgress):
                    yield step
                else:
                    name, args = step
        except ray.exceptions.RayError as error:
            raise ModelError(f"{source} could not be fetched: {cause(str(error))}") from None
        finally:
            ray.cancel(steps, force=True)
        yield PullProgress("writing manifest")
        await asyncio.to_thread(edits.add_model, name, args | {"aliases": [alias]}, logger.info)
        logger.info("Added %s, from %s", name, source)
        await self._until(lambda listed: name in listed)

    async def remove(self, name: str) -> None:
        await asyncio.to_thread(lambda: _edits().remove_model(name))
        logger.info("Removed %s", name)
        await self._until(lambda listed: name not in listed)

    async def _until(self, shows: Callable[[list[str]], bool]) -> None:
        try:
            async with asyncio.timeout(_LISTED_S):
                while not shows([model.name for model in self._backend.models()]):
                    self._backend.outdated.set()
                    await asyncio.sleep(0.05)
        except TimeoutError:
            logger.warning("The config has changed, but the list of models has not yet followed")


def _edits() -> Any:
    from serve_app.cluster.launcher import edits

    return edits
