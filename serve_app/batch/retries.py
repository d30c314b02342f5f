"""Gets each request a final reply, or stops the run when the fault is not the request's."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable

from serve_app.batch.concurrency import ConcurrencyLimiter
from serve_app.batch.requests import BatchReply, BatchRequest, Client, Outcome, Target
from serve_app.errors import DroverError

ATTEMPTS = 4
MOST_IN_A_ROW = 20
"""The run stops once more requests than this fail for good with no success between them."""
_FIRST_CONTACT_S = 5
_FINAL = (Outcome.DONE, Outcome.INVALID)


class Retries:
    def __init__(
        self,
        client: Client,
        patience_s: float,
        note: Callable[[str], None],
        is_rare: Callable[[Target], bool],
    ) -> None:
        self.limiter = ConcurrencyLimiter()
        self._client = client
        self._patience_s = patience_s
        self._note = note
        self._is_rare = is_rare
        self._began = time.monotonic()
        self._answered: set[Target] = set()
        self._probed: dict[Target, float] = {}
        self._probing = asyncio.Lock()
        self._suspect_lock = asyncio.Lock()
        self._in_a_row = 0

    async def send(self, request: BatchRequest) -> BatchReply:
        """Retries until there is a reply to record. Raises DroverError when the run must stop."""
        attempts, reply = 1, await self._attempt(request)
        while reply.outcome not in _FINAL:
            if not await self._target_works(request, reply):
                return reply
            if attempts >= (2 if reply.harmful else ATTEMPTS):
                return self._give_up(reply)
            # A request that crashes engines takes others with it, so suspects go one at a time.
            suspect = reply.harmful or attempts > 1
            async with self._suspect_lock if suspect else contextlib.nullcontext():
                attempts, reply = attempts + 1, await self._attempt(request)
        if reply.outcome is Outcome.DONE:
            self._in_a_row = 0
        return reply

    async def _attempt(self, request: BatchRequest) -> BatchReply:
        """Sends the request, and again for as long as the endpoint says that it is busy."""
        while True:
            await self.limiter.enter()
            reply = await self._client.call(request)
            if reply.outcome is not Outcome.BUSY and not await self._starved(request, reply):
                break
            self.limiter.leave_refused(reply.retry_after_s)
            if not self.limiter.open:
                self._note(f"waiting: {reply.message}")
            await asyncio.sleep(reply.retry_after_s * random.uniform(1, 1.25))
        self.limiter.leave()
        if reply.outcome is Outcome.UNAUTHORIZED:
            raise DroverError(
                f"{self._client.url} refused the API key: {reply.message} Set DROVER_API_KEY."
            )
        if reply.outcome is Outcome.DONE:
            self._answered.add(request.target)
        return reply

    async def _starved(self, request: BatchRequest, reply: BatchReply) -> bool:
        """Whether it timed out in the queue of a model that has replicas, and so is only busy."""
        if reply.code != "queue_timeout":
            return False
        models = await self._client.models() or {}
        entries = [models[request.model]] if request.model in models else models.values()
        return any(entry.get("replicas") for entry in entries)

    async def _target_works(self, request: BatchRequest, failure: BatchReply) -> bool:
        """Waits until a probe of the same model succeeds. False if the name is likely a typo."""
        target, failed_at, pause_s = request.target, time.monotonic(), 0.05
        async with self._probing:
            since = time.monotonic()
            while self._probed.get(target, 0) < failed_at:
                await asyncio.sleep(min(pause_s, self._patience_s / 10))
                failure = await self._attempt(request.probe())
                if failure.outcome in _FINAL:
                    self._probed[target] = time.monotonic()
                elif time.monotonic() < self._deadline(target, failure, since):
                    self._note(f"waiting: {failure.message}")
                    pause_s = min(2 * pause_s, 2)
                elif self._is_unknown(target, failure) and self._is_rare(target):
                    return False
                else:
                    raise self._outage(request, failure)
        return True

    def _is_unknown(self, target: Target, failure: BatchReply) -> bool:
        return failure.outcome is Outcome.REFUSED and target not in self._answered

    def _deadline(self, target: Target, failure: BatchReply, since: float) -> float:
        """When to stop probing: soon if nothing ever answered, since that suggests a mistake."""
        brief_s = min(self._patience_s, _FIRST_CONTACT_S)
        if self._is_unknown(target, failure):
            # Wait briefly: the ingress hears of a new model a moment after it is deployed.
            return self._began + brief_s
        hopeless = failure.outcome is Outcome.UNREACHABLE or failure.code == "model_unavailable"
        return since + (brief_s if hopeless and not self._answered else self._patience_s)

    def _outage(self, request: BatchRequest, failure: BatchReply) -> DroverError:
        if failure.outcome is Outcome.UNREACHABLE:
            return DroverError(
                f"nothing answers at {self._client.url} ({failure.message}); start `drover serve`, "
                "or name another endpoint"
            )
        status = f"HTTP {failure.status}: " if failure.status else ""
        model = f" for the model {request.model!r:.200}" if request.model else ""
        return DroverError(
            f"{self._client.url} is not serving {request.route}{model}: {status}{failure.message}"
        )

    def _give_up(self, reply: BatchReply) -> BatchReply:
        self._in_a_row += 1
        if reply.outcome is Outcome.UNREACHABLE or self._in_a_row > MOST_IN_A_ROW:
            raise DroverError(
                f"{self._client.url} answers trivial requests but keeps failing these: "
                f"{reply.message}"
            )
        return reply
