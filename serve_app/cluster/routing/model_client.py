"""The calls that one ingress replica has open to one model, through its Serve handle."""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _set_request_context
from ray.serve.exceptions import BackPressureError, RayServeException

from serve_app.cluster.routing.relay import MAX_MESSAGE, ReplicaRequest, ReplyMessage
from serve_app.cluster.state.views import ModelView
from serve_app.errors import EngineLost, TooManyRequests, Unavailable

_LOSSES = (RayError, RayServeException, grpc.RpcError, StopAsyncIteration)


class Assignment:
    """A call that a replica has accepted."""

    def __init__(self, result: Any) -> None:
        self._result = result
        # Only gRPC results name their actor, and only they can outlive a vanished node.
        actor = getattr(result, "_actor_id", None)
        self.actor: str | None = actor.hex() if actor else None

    async def next(self) -> Any:
        try:
            return await self._result.__anext__()
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            raise EngineLost("the replica went away during the request") from None
        except _LOSSES as error:
            raise EngineLost("the replica went away during the request") from error

    async def body(self, message: ReplyMessage) -> AsyncIterator[bytes]:
        while True:
            if message.body:
                yield message.body
            if message.error:
                raise message.error
            if message.last:
                return
            message = await self.next()

    def cancel(self) -> None:
        self._result.cancel()


class ModelClient:
    def __init__(self, view: ModelView) -> None:
        self.view: ModelView | None = view
        self.name = view.name
        self.in_flight = 0
        self.last_used = 0.0
        self._changed = asyncio.Event()
        self._unassigned: set[asyncio.Timeout] = set()
        self._assigned: set[Assignment] = set()
        self._handles: dict[tuple[str, bool], Any] = {}

    def update(self, view: ModelView | None, lost_actors: frozenset[str]) -> None:
        """`view` is None once the model has been removed."""
        self.view = view
        self._changed.set()
        self._changed = asyncio.Event()
        if view is None or view.held or view.model.state == "failed":
            for scope in self._unassigned:
                if not scope.expired():
                    scope.reschedule(0)
        for assignment in self._assigned:
            if assignment.actor in lost_actors:
                assignment.cancel()

    @contextmanager
    def counted(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
            self.last_used = time.time()

    async def assign(
        self, method: str, request: ReplicaRequest | None, timeout_s: float
    ) -> Assignment:
        """Waits until a replica accepts. Pair with `release`."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while True:
            view = self._usable_view()
            try:
                async with asyncio.timeout_at(deadline) as scope:
                    if view.held or not view.digest:
                        await self._changed.wait()
                        continue
                    self._unassigned.add(scope)
                    assignment = await self._offer(method, request)
            except TimeoutError:
                if loop.time() < deadline - 0.005:
                    continue
                reason = self._usable_view().model.reason or "every slot is busy"
                raise Unavailable(
                    f"no replica of '{self.name}' took the request within {timeout_s:.0f} s: "
                    f"{reason}",
                    code="queue_timeout",
                    retry_after_s=5,
                ) from None
            finally:
                self._unassigned.discard(scope)
            self._assigned.add(assignment)
            return assignment

    def release(self, assignment: Assignment) -> None:
        self._assigned.discard(assignment)
        assignment.cancel()

    def _usable_view(self) -> ModelView:
        if self.view is None:
            raise Unavailable(f"the model '{self.name}' has been removed")
        if self.view.model.state == "failed":
            reason = self.view.model.reason
            raise Unavailable(f"the model '{self.name}' failed to start: {reason}")
        return self.view

    async def _offer(self, method: str, request: ReplicaRequest | None) -> Assignment:
        # gRPC is the cheaper transport, but its messages stop at 4 MiB.
        handle = self._handle(
            method, request is not None and len(request.call.body) > 2 * MAX_MESSAGE
        )

        def send() -> Any:
            # Serve's router confuses two waiting calls that share one request context.
            _set_request_context(request_id=request.call.request_id if request else "")
            return handle.remote(request)

        routing: asyncio.Future[Any] = contextvars.Context().run(send)._replica_result_future
        try:
            return Assignment(await routing)
        except asyncio.CancelledError:
            if routing.done() and not routing.cancelled() and routing.exception() is None:
                routing.result().cancel()
            raise
        except BackPressureError as error:
            raise TooManyRequests(error.message, code="queue_full", retry_after_s=1) from None
        except (*_LOSSES, RuntimeError) as error:
            message = f"no replica of '{self.name}' could be reached: {error}"
            raise EngineLost(message, code="engine_restarting") from error

    def _handle(self, method: str, large: bool) -> Any:
        if (method, large) not in self._handles:
            handle = serve.get_deployment_handle("Replica", self.name, _check_exists=False)
            if not handle.is_initialized:
                handle._init(_run_router_in_separate_loop=False)
            self._handles[method, large] = handle.options(
                method_name=method,
                stream=True,
                _by_reference=large,
                request_serialization="pickle",
                response_serialization="pickle",
            )
        return self._handles[method, large]

    def connect(self) -> None:
        """Starts the handle now, so that it knows the replicas should the controller go down."""
        if self.view and self.view.digest:
            self._handle("call", False)
