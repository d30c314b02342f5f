"""A replica's claim on its node's memory, which it makes before each start and each wake."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from serve_app.cluster.ray_compat import gcs, kv
from serve_app.cluster.scaling import memory
from serve_app.cluster.state import discovery, gcs_store, problems, records, worker
from serve_app.cluster.state.records import MemoryClaim
from serve_app.config.units import human
from serve_app.engine.options.plan import Plan

# Serve gives up on a model after three replicas in a row that did not start.
_MOST_MOVES = 2


class BetterElsewhere(Exception):
    """Ends a replica's constructor, so that Serve places the replica again."""


class NodeMemory:
    def __init__(
        self, model: str, replica: str, publish: Callable[[MemoryClaim, str], Awaitable[None]]
    ) -> None:
        """`publish` stores a claim and the reason for any wait, and returns once others see it."""
        self._model, self._replica, self._publish = model, replica, publish
        self._node = worker.node_id()

    async def take(self, plan: Plan) -> tuple[Plan, MemoryClaim]:
        """Waits until the plan fits. Its prompt cache may then grow into what is left."""
        others = await self._wait_for(memory.claim_for(plan), self.move_if_possible)
        plan, claim = memory.settled(plan, others)
        await self._publish(claim, "")
        await asyncio.to_thread(kv.remove, records.MOVES + self._model)
        return plan, claim

    async def take_again(self, claim: MemoryClaim, turn_away: Callable[[], None]) -> None:
        """For a wake. While it waits, `turn_away` leaves its calls to a replica that serves."""
        loop = asyncio.get_running_loop()

        def if_another_serves(_: int) -> None:
            with problems.tolerated(
                f"Calls to {self._model} wait, though another replica may serve"
            ):
                reports = gcs_store.read().reports.values()
                if any(r.model == self._model and r.state == "ready" for r in reports):
                    loop.call_soon_threadsafe(turn_away)

        await self._wait_for(claim, if_another_serves)

    async def _wait_for(
        self, claim: MemoryClaim, when_full: Callable[[int], None]
    ) -> list[MemoryClaim]:
        """Returns the other claims on this node. The ingress evicts idle models meanwhile."""
        while True:
            others = await asyncio.to_thread(self._others, claim)
            if memory.fits(claim, others):
                # Claiming before a second look keeps two replicas from taking the same bytes.
                await self._publish(claim, "")
                others = await asyncio.to_thread(self._others, claim)
                if memory.fits(claim, others):
                    return others
            reason = (
                f"waiting for {human(claim.needed)} of memory; other replicas on its node hold "
                f"{human(memory.used(others))} of {human(claim.node_total)}. Lower `context` or "
                "`slots`, or set `min_replicas: 0` so that models take turns"
            )
            await self._publish(claim.model_copy(update={"waiting": True}), reason)
            await asyncio.to_thread(when_full, claim.needed)
            await asyncio.sleep(random.uniform(0.2, 0.6))

    def move_if_possible(self, needed: int) -> None:
        """Raises BetterElsewhere if another node has this much memory free. Blocks."""
        key = records.MOVES + self._model
        moves = int(kv.get(key) or 0)
        if moves >= _MOST_MOVES or len(discovery.nodes()) == 1:
            return
        cluster = discovery.read_state()
        model = cluster.models.get(self._model)
        if model and memory.room_elsewhere(needed, model.need, self._node, cluster):
            kv.put(key, str(moves + 1))
            raise BetterElsewhere(f"this node lacks {human(needed)} of memory, and another has it")

    def _others(self, claim: MemoryClaim) -> list[MemoryClaim]:
        reports = []
        with problems.tolerated(f"{self._model} starts without counting its node's other replicas"):
            found = [r for key, r in gcs_store.read().reports.items() if key != self._replica]
            if not memory.fits(claim, memory.held(found, self._node)):
                # A replica that has ended leaves its report until an ingress removes it.
                found = [r for r in found if r.node == self._node and gcs.actor_is_alive(r.actor)]
            reports = found
        return memory.held(reports, self._node)
