"""Sends a stream of requests, with enough of them open to keep every slot busy."""

import asyncio
import resource
from collections import Counter
from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from serve_app.batch.concurrency import target_concurrency
from serve_app.batch.requests import BatchReply, BatchRequest, Client, Target
from serve_app.batch.retries import Retries

T = TypeVar("T")
MAX_BYTES = 64 * 2**20
"""The cap on open requests' bodies. The ingress buffers them alongside interactive requests."""
_POLL_S = 1


@dataclass(frozen=True)
class SendLimits:
    concurrency: int = 4096
    """The most requests open at once. The models' size usually sets a lower number."""
    patience_s: float = 600
    """How long an endpoint that worked may be down before the run stops."""
    timeout_s: float = 3600
    """How long one attempt may take."""


class Sender:
    """Sends one stream of requests. Create it inside the event loop."""

    def __init__(
        self,
        client: Client,
        limits: SendLimits,
        note: Callable[[str], None],
        is_rare: Callable[[Target], bool] = lambda target: False,
    ) -> None:
        self._client = client
        self._retries = Retries(self._client, limits.patience_s, note, is_rare)
        self._most = min(limits.concurrency, _spare_descriptors())
        self._models: dict[str, dict[str, Any]] = {}
        self._open: Counter[str] = Counter()
        self._bytes = 0
        self._ceiling = 1
        self._changed = asyncio.Event()

    async def send(
        self, requests: AsyncIterable[tuple[T, BatchRequest]], done: Callable[[T, BatchReply], None]
    ) -> None:
        """Calls `done` with each request's tag and reply. The first error stops them all."""
        try:
            self._models = await self._client.models() or {}
            async with asyncio.TaskGroup() as group:
                watcher = group.create_task(self._watch_replicas())
                async for tag, request in requests:
                    await self._wait_for_capacity(request)
                    group.create_task(self._send_one(tag, request, done))
                watcher.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _wait_for_capacity(self, request: BatchRequest) -> None:
        self._open[request.model] += 1
        self._bytes += len(request.body)
        if self._open[request.model] == 1:
            self._resize()
        while (n := self._open.total()) > 1 and (n > self._ceiling or self._bytes > MAX_BYTES):
            self._changed.clear()
            await self._changed.wait()

    async def _send_one(
        self, tag: T, request: BatchRequest, done: Callable[[T, BatchReply], None]
    ) -> None:
        done(tag, await self._retries.send(request))
        self._bytes -= len(request.body)
        self._open[request.model] -= 1
        if not self._open[request.model]:
            del self._open[request.model]
            self._resize()
        self._changed.set()

    async def _watch_replicas(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            # Look for new replicas only if the replica count is what limits concurrency.
            if self._ceiling < self._most and self._retries.limiter.limit >= self._ceiling:
                self._models = await self._client.models() or self._models
                self._resize()
                self._changed.set()

    def _resize(self) -> None:
        self._ceiling = min(self._most, target_concurrency(self._open, self._models))


def _spare_descriptors() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**20 if soft == resource.RLIM_INFINITY else max(soft // 2, soft - 256)
