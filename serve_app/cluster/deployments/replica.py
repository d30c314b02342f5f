"""The `Replica` deployment: one supervised llama-server."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from ray import serve

from serve_app.api.status.document import Memory
from serve_app.cluster.deployments.memory_claim import BetterElsewhere, NodeMemory
from serve_app.cluster.deployments.metrics import EngineMetrics
from serve_app.cluster.deployments.rpc_actors import RemotePeer, start_rpc_actors
from serve_app.cluster.planning.engine_plan import plan_engine
from serve_app.cluster.ray_compat import controller, kv
from serve_app.cluster.replies.plain import Plain
from serve_app.cluster.replies.sender import Sender
from serve_app.cluster.routing import messages
from serve_app.cluster.scaling import spare_worker
from serve_app.cluster.state import gcs_store, problems, records, releases, worker
from serve_app.cluster.state.records import (
    EngineProcess,
    MemoryClaim,
    ReplicaReport,
    StartedConfig,
    digest,
)
from serve_app.config.model import ModelConfig
from serve_app.engine.supervisor import Supervisor
from serve_app.errors import ConfigError, DoesNotFit, DroverError

logger = logging.getLogger("drover.replica")
_MAX_BACKOFF_S = 30
_FAILURES_TO_REPORT = 3
_FAILURES_TO_GIVE_UP = 6
# Serve sends a replica nothing until its controller has seen that the constructor is done.
_UNTIL_ROUTED_S = (0.01, 0.02, 0.04)
_IDLE_REPORT_S = 5
_PAUSE_S = 2
# A first request often comes right after the start, and should have the node to itself.
_UNUSED_S = 10


class Replica:
    async def __init__(self, args: dict[str, Any]) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        worker.attach_logging(context.replica_tag, context.app_name)
        self._id, self._name = context.replica_tag, context.app_name
        self._config = ModelConfig.parse(args)
        self._report = ReplicaReport(
            digest=digest(args),
            state="starting",
            model=self._name,
            actor=worker.actor_id(),
            node=worker.node_id(),
            protocol=releases.PROTOCOL,
        )
        self._engine: Supervisor | None = None
        self._cleanup = contextlib.ExitStack()
        self._peers: list[RemotePeer] = []
        self._retired = ""
        self._notes = ""
        self._memory = NodeMemory(self._name, self._id, self._publish_claim)
        self._sender = Sender(self._id, self._unread_tokens)
        self._published: ReplicaReport | None = None
        self._publishing = asyncio.Lock()
        self._changed = asyncio.Event()
        self._idle = False
        self._tasks = [problems.background(self._publish(), f"{self._name} no longer reports")]

        self._engine = await self._start_until_it_works(args)
        self._update_report(reason="", ready_at=time.time(), revision=self._engine.facts.revision)
        # Requests wait only for a model's first replica, and a large cluster's rounds are long.
        if context.rank and context.rank.rank == 0:
            self._tasks.append(asyncio.create_task(controller.run_rounds(_UNTIL_ROUTED_S)))
        if self._config.elastic:
            self._tasks.append(problems.background(self._keep_spare(), spare_worker.NONE_KEPT))

    async def _start_until_it_works(self, args: dict[str, Any]) -> Supervisor:
        # After three failed constructors Serve would give up for good, so this one tries again.
        failures = 0
        while True:
            try:
                return await self._start(args)
            except Exception as error:
                await asyncio.to_thread(self._cleanup.close)
                self._update_report(claim=None)
                if isinstance(error, BetterElsewhere):
                    raise
                explained = isinstance(error, DroverError)
                reason = str(error) if explained else f"{type(error).__name__}: {error}"
                logger.error("Could not start: %s", reason, exc_info=not explained)
                failures += 1
                # One failure may be chance, and must not turn waiting requests away.
                final = failures > 1 or isinstance(error, ConfigError)
                self._update_report(state="failed" if final else "starting", reason=reason)
                asked_s = getattr(error, "retry_after_s", None) or 0
                await asyncio.sleep(
                    max(asked_s, min(_MAX_BACKOFF_S, 0.25 * 2 ** min(failures, 10)))
                )

    async def _start(self, args: dict[str, Any]) -> Supervisor:
        loop = asyncio.get_running_loop()

        def progress(text: str) -> None:
            logger.info(text)
            if self._report.state != "failed":
                loop.call_soon_threadsafe(lambda: self._update_report(reason=text))

        await asyncio.to_thread(releases.check_ingresses)
        self._peers = start_rpc_actors(self._config, self._cleanup)
        planning = partial(
            plan_engine,
            self._name,
            self._config,
            node_cpus=worker.node_cpus(),
            pins=gcs_store.Pins(self._name, self._report.digest),
            report=progress,
            cleanup=self._cleanup,
        )
        try:
            plan, claim = await self._memory.take(await asyncio.to_thread(planning))
        except DoesNotFit as error:
            await asyncio.to_thread(self._memory.move_if_possible, error.needed)
            raise
        self._notes, size = "; ".join(plan.notes), plan.footprint
        self._update_report(
            memory=Memory(host=size.host, gpu=sum(size.devices), spilled=size.spilled)
        )
        member = EngineProcess(
            node=worker.node_address(),
            node_id=worker.node_id(),
            build=plan.binary.build,
            threads=plan.threads,
            cores=plan.cores,
            gpus=worker.granted_gpus(),
        )
        if self._peers:
            progress("waiting for the other nodes")
        self._update_report(members=(member, *[await peer.join() for peer in self._peers]))
        progress(f"loading {plan.weights.name}")
        engine = Supervisor(
            plan,
            peers=self._peers,
            on_change=self._engine_changed,
            before_wake=partial(self._memory.take_again, claim),
        )
        await asyncio.gather(engine.start(), controller.run_rounds(()))
        try:
            started = StartedConfig(args=args, facts=engine.facts)
            await asyncio.to_thread(gcs_store.put, records.STARTED + self._name, started)
        except Exception:
            await engine.stop()
            raise
        return engine

    async def call(self, request: Plain) -> AsyncIterator[Plain]:
        """Lasts as long as the reply does, and yields only why that could not be sent."""
        assert self._engine is not None
        if self._idle:
            self._idle = False
            # Not at once, since the report would then delay this call.
            asyncio.get_running_loop().call_later(0.5, self._changed.set)
        try:
            call, reply_to, number = messages.read_request(request)
            await self._sender.send(reply_to, number, self._engine.call(call))
        except DroverError as error:
            yield messages.of_error(error)

    async def facts(self, _: None) -> AsyncIterator[Plain]:
        assert self._engine is not None
        yield messages.of_facts(self._engine.facts)

    async def check_health(self) -> None:
        """Reads only memory, so that a stalled mount can't fail it."""
        if self._retired:
            raise DroverError(f"This replica stops first, because {self._retired}.")
        if self._engine and (lost := [peer.node for peer in self._peers if peer.lost]):
            raise DroverError(f"This replica has lost its member on {', '.join(lost)}.")
        if self._engine and (now := self._engine.snapshot()).failures >= _FAILURES_TO_GIVE_UP:
            raise DroverError(f"The engine keeps failing here: {now.reason}")

    async def __del__(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._engine:
            await self._engine.stop()
        self._sender.close()
        await asyncio.to_thread(self._cleanup.close)

    def _unread_tokens(self) -> int:
        return self._engine.snapshot().unread_tokens if self._engine else 0

    def _update_report(self, **changes: Any) -> None:
        self._report = self._report.model_copy(update=changes)
        self._changed.set()

    def _engine_changed(self) -> None:
        if self._engine and self._engine.snapshot().state == "asleep":
            self._update_report(claim=None)
        self._changed.set()

    async def _publish_claim(self, claim: MemoryClaim, reason: str) -> None:
        # A replica that has failed keeps its reason, unless it now waits for something else.
        failed = self._report.state == "failed" and not claim.waiting
        changes = {} if failed else {"state": "starting", "reason": reason}
        self._update_report(claim=claim, **changes)
        await self._publish_now()

    def _current_report(self) -> ReplicaReport:
        if self._engine is None:
            return self._report.model_copy(update={"problems": problems.lasting()})
        now = self._engine.snapshot()
        pids = zip(self._report.members, (now.pid, *now.peer_pids), strict=True)
        failing = now.state == "restarting" and now.failures >= _FAILURES_TO_REPORT
        live = {
            "state": "failed" if failing else now.state,
            "reason": now.reason or self._report.reason or self._notes,
            "problems": problems.lasting(),
            "members": tuple(member.model_copy(update={"pid": pid}) for member, pid in pids),
        }
        counts = ("busy", "queued", "last_used", "starts", "wakes", "restarts", "prompts_not_kept")
        return self._report.model_copy(update=live | {name: getattr(now, name) for name in counts})

    async def _publish(self) -> None:
        metrics = EngineMetrics(self._name, self._id)
        while True:
            self._changed.clear()
            report = self._current_report()
            metrics.observe(report, self._engine.facts.slots if self._engine else 0)
            self._idle = not report.busy and time.time() - report.last_used > _IDLE_REPORT_S
            await self._publish_now()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_REPORT_S if self._idle else 1):
                    await self._changed.wait()

    async def _publish_now(self) -> None:
        async with self._publishing:
            report = self._current_report()
            with problems.tolerated(f"A replica of {self._name} can't report to Ray's store"):
                await asyncio.to_thread(self._sync, report if report != self._published else None)
                self._published = report

    def _sync(self, report: ReplicaReport | None) -> None:
        worker.check_disk()
        if report:
            gcs_store.put(records.REPORT + self._id, report)
        self._retired = self._retired or kv.get(records.RETIRE + self._id) or ""

    async def _keep_spare(self) -> None:
        """A worker's start takes a core for seconds, so it waits for a pause in the calls."""
        first = True
        while True:
            await asyncio.sleep(_PAUSE_S / 4 if first else _PAUSE_S)
            report = self._current_report()
            pause_s = _PAUSE_S if report.last_used > report.ready_at else _UNUSED_S
            if not report.busy and time.time() - max(report.last_used, report.ready_at) >= pause_s:
                # Only once, or two models would replace each other's spare worker for ever.
                await asyncio.to_thread(spare_worker.keep_one, replace=first)
                first = False
