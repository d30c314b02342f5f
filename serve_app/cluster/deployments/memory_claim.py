"""A replica's claim on its node's memory, which it makes before each start and each wake."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable

from serve_app.cluster.ray_compat import gcs, kv
from serve_app.cluster.scaling import memory
from serve_app.cluster.state import discovery, gcs_store, records, worker
from serve_app.cluster.state.records import MemoryClaim
from serve_app.config.units import human
from serve_app.engine.options.plan import Plan
from serve_app.engine.sizing.sizer import on_this_node, with_spare_memory

logger = logging.getLogger("drover.replica")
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
        claim = memory.claim_for(plan)
        others = await self.wait_for(claim, may_move=True)
        plan = with_spare_memory(plan, memory.unclaimed(claim, others))
        claim = claim.model_copy(update={"spare": on_this_node(plan) - claim.needed})
        await self._publish(claim, "")
        await asyncio.to_thread(kv.remove, records.MOVES + self._model)
        return plan, claim

    async def wait_for(self, claim: MemoryClaim, *, may_move: bool = False) -> list[MemoryClaim]:
        """Returns the other claims on this node. The ingress evicts idle models meanwhile."""
        while True:
            others = await asyncio.to_thread(self._others, claim)
            if memory.fits(claim, others):
                # Claiming before a second look keeps two replicas from taking the same bytes.
                await self._publish(claim, "")
                others = await asyncio.to_thread(self._others, claim)
                if memory.fits(claim, others):
                    return others
            if may_move:
                await asyncio.to_thread(self.move_if_possible, claim.needed)
            reason = (
                f"waiting for {human(claim.needed)} of memory; other replicas on its node hold "
                f"{human(memory.used(others))} of {human(claim.node_total)}. Lower `context` or "
                "`slots`, or set `min_replicas: 0` so that models take turns"
            )
            await self._publish(claim.model_copy(update={"waiting": True}), reason)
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
        try:
            reports = [r for key, r in gcs_store.read().reports.items() if key != self._replica]
            if not memory.fits(claim, memory.held(reports, self._node)):
                # A replica that has ended leaves its report until an ingress removes it.
                reports = [
                    r for r in reports if r.node == self._node and gcs.actor_is_alive(r.actor)
                ]
        except Exception as error:
            logger.warning("Starting without counting the node's other replicas: %r", error)
            return []
        return memory.held(reports, self._node)
