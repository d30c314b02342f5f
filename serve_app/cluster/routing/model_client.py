"""The calls that one ingress replica has open to one model, through its Serve handle."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from ray.serve.exceptions import BackPressureError

from serve_app.cluster.ray_compat.handles import LOSSES, AcceptedCall, ReplicaHandle
from serve_app.cluster.replies.receiver import IncomingReply
from serve_app.cluster.routing import messages
from serve_app.cluster.routing.messages import ReplicaRequest
from serve_app.cluster.state.views import ModelView
from serve_app.engine.calls import Facts
from serve_app.errors import DroverError, EngineLost, TooManyRequests, Unavailable

logger = logging.getLogger("drover.ingress")
_LARGE_BODY = 2 * 2**20


class ModelClient:
    def __init__(self, view: ModelView) -> None:
        self.view: ModelView | None = view
        """None once the model has been removed."""
        self.in_flight = 0
        self.last_used = 0.0
        self._name = view.name
        self._changed = asyncio.Event()
        self._waiting: set[asyncio.Timeout] = set()
        """One for each call in Serve's router. Making it expire takes the call back."""
        self._accepted: dict[AcceptedCall, asyncio.Task[None] | None] = {}
        """Each with the task that waits for its end, if it has a reply."""
        self._handles: dict[tuple[str, bool], ReplicaHandle] = {}

    def update(self, view: ModelView | None, lost_actors: frozenset[str]) -> None:
        # A replica that drains first has no call on its way to it.
        vanished = self.view and any(r.actor in lost_actors for r in self.view.running)
        self.view = view
        self._changed.set()
        self._changed = asyncio.Event()
        if vanished or view is None or view.evicted or view.model.state == "failed":
            self._take_back_waiting_calls()
        for call in self._accepted:
            if call.actor in lost_actors:
                call.cancel()
        if view and view.digest:
            # Started now, so that it knows the replicas should the controller go down.
            self._handle("call", large=False)
        if not self.in_flight:
            for handle in self._handles.values():
                handle.rest(time.time() - self.last_used if view else math.inf)

    def leave_silent(self, replica: str) -> None:
        """Ray takes a minute to give up on a node, and until then Serve would wait for it."""
        for handle in self._handles.values():
            handle.distrust(replica)
        for call in self._accepted:
            if call.replica == replica:
                call.cancel()
        self._take_back_waiting_calls()

    def _take_back_waiting_calls(self) -> None:
        """Serve does not say which replica it is offering each one to."""
        for timeout in self._waiting:
            if not timeout.expired():
                timeout.reschedule(0)

    def usable_view(self) -> ModelView:
        if self.view is None:
            raise removed(self._name)
        if (model := self.view.model).state == "failed":
            raise Unavailable(f"the model '{self._name}' failed to start: {model.reason}")
        return self.view

    async def facts(self, timeout_s: float) -> Facts:
        with self._counted():
            call = await self._route("facts", None, timeout_s)
            self._accepted[call] = None
            try:
                return messages.read_facts(await _receive(call))
            finally:
                self._release(call)

    @asynccontextmanager
    async def lease(
        self, request: ReplicaRequest, reply: IncomingReply, timeout_s: float
    ) -> AsyncIterator[AcceptedCall]:
        """Waits until a replica accepts. Leaving the context early cancels the call.

        The reply comes another way. Serve counts the request for as long as this call is open.
        """
        with self._counted():
            call = await self._route("call", request, timeout_s)
            watching = self._accepted[call] = asyncio.create_task(_watch(call, reply))
            watching.add_done_callback(lambda _: self._release(call))
            try:
                yield call
            finally:
                # The replica ends a whole reply's call, since Serve counts a cancel as an error.
                if not reply.whole:
                    watching.cancel()

    def _release(self, call: AcceptedCall) -> None:
        del self._accepted[call]
        call.cancel()

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
            self.last_used = time.time()

    async def _route(
        self, method: str, request: ReplicaRequest | None, timeout_s: float
    ) -> AcceptedCall:
        # gRPC is the cheaper transport, but its messages stop at 4 MiB.
        large = request is not None and len(request.call.body) > _LARGE_BODY
        deadline = time.monotonic() + timeout_s
        try:
            async with asyncio.timeout(timeout_s) as timeout:
                while (view := self.usable_view()).evicted or not view.digest:
                    await self._changed.wait()
                self._waiting.add(timeout)
                request_id = request.call.request_id if request else ""
                return await self._handle(method, large=large).call(request, request_id)
        except TimeoutError:
            reason = self.usable_view().model.reason or "every slot is busy"
            if time.monotonic() < deadline - 0.005:
                raise EngineLost(
                    f"a replica of '{self._name}' has gone: {reason}", code="engine_restarting"
                ) from None
            raise Unavailable(
                f"no replica of '{self._name}' took the request within {timeout_s:.0f} s: {reason}",
                code="queue_timeout",
                retry_after_s=5,
            ) from None
        except BackPressureError as error:
            raise TooManyRequests(error.message, code="queue_full", retry_after_s=1) from None
        except (*LOSSES, RuntimeError) as error:
            message = f"no replica of '{self._name}' could be reached: {error}"
            raise EngineLost(message, code="engine_restarting") from error
        finally:
            self._waiting.discard(timeout)

    def _handle(self, method: str, *, large: bool) -> ReplicaHandle:
        if (method, large) not in self._handles:
            self._handles[method, large] = ReplicaHandle(self._name, method, by_reference=large)
        return self._handles[method, large]


async def _watch(call: AcceptedCall, reply: IncomingReply) -> None:
    """A call ends before its reply only if the replica is gone, or says why it can't send it."""
    try:
        reply.end(messages.read_error(await _receive(call)))
    except EngineLost as lost:
        reply.end(lost)
    except Exception as error:  # Serve raises whatever the replica's own code did.
        logger.error("A replica failed on a call", exc_info=error)
        reply.end(DroverError("Drover failed in the replica. The server's log has the cause."))


async def _receive(call: AcceptedCall) -> Any:
    """The replica's next message."""
    try:
        return await call.next()
    except asyncio.CancelledError:
        # Unless this task itself is being cancelled, `update` has found the replica gone.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise EngineLost("the replica went away during the request") from None
    except LOSSES as error:
        raise EngineLost("the replica went away during the request") from error


def removed(model: str) -> Unavailable:
    return Unavailable(f"the model '{model}' has been removed")
