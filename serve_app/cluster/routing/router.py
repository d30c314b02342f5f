"""The Serve request router that keeps calls with their prompt caches."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict, deque
from typing import Any

from ray.serve.request_router import (
    PendingRequest,
    ReplicaID,
    RequestRouter,
    RunningReplica,
)

from serve_app.cluster.routing.ranking import Candidate, PrefixIndex, choose
from serve_app.cluster.routing.relay import ReplicaRequest

_PICK_LIFE_S = 0.05
_PROBED = 4
_SILENCE_S = 0.25


class CacheRouter(RequestRouter):
    def initialize_state(self, **kwargs: Any) -> None:
        self._prefixes = PrefixIndex()
        self._sent: Counter[ReplicaID] = Counter()
        self._picks: defaultdict[ReplicaID, deque[float]] = defaultdict(deque)
        self._freed = asyncio.Event()
        self._silent: dict[ReplicaID, asyncio.Task[None]] = {}

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        request = _envelope(pending_request)
        if request is None:
            return [candidate_replicas]
        request.waited_s = time.time() - pending_request.created_at

        replicas = {
            r.replica_id.unique_id: r
            for r in candidate_replicas
            if r.replica_id not in self._silent
        }
        if not replicas:
            return [candidate_replicas]  # Serve probes each before it sends anything.
        call = request.call
        liked = self._prefixes.prefer(replicas, call.prefixes, call.affinity or call.request_id)
        if request.shared and len(replicas) > 1:
            # Other ingress replicas send calls too, so only the replicas know their load.
            await self._probe_queue_lens([replicas[r] for r in liked.order[:_PROBED]], 0)
        ranked = [self._candidate(replicas[r], request) for r in liked.order]
        best = choose(ranked, liked.own, request.slots, request.avoid)
        chosen = replicas[best.id]
        if best.load >= chosen.max_ongoing_requests:
            return [[r for r in replicas.values() if r is chosen or _usable(r, request)]]
        self._picks[chosen.replica_id].append(time.monotonic())
        return [[chosen]]

    def _candidate(self, replica: RunningReplica, request: ReplicaRequest) -> Candidate:
        key = replica.replica_id
        load = self.replica_queue_len_cache.get(key)
        if load is None:
            # Spares the first call after a pause a probe. The replica corrects a wrong guess.
            load = self._sent[key]
            self.replica_queue_len_cache.update(key, load)
        # A burst is routed before any of it is sent, so picks count as load until then.
        picks = self._picks[key]
        while picks and time.monotonic() - picks[0] > _PICK_LIFE_S:
            picks.popleft()
        state = request.states.get(key.unique_id, "ready")
        return Candidate(key.unique_id, load + len(picks), state)

    def on_replica_actor_unavailable(self, replica_id: ReplicaID) -> None:
        # A dead replica has no load, so it would attract every call until Serve removes it.
        super().on_replica_actor_unavailable(replica_id)
        if replica_id not in self._silent:
            self._silent[replica_id] = asyncio.create_task(self._await_answer(replica_id))

    async def _await_answer(self, replica_id: ReplicaID) -> None:
        try:
            while replica := self.curr_replicas.get(replica_id):
                await asyncio.sleep(_SILENCE_S)
                ((_, load),) = await self._probe_queue_lens([replica], 4)
                if load is not None:
                    return
        finally:
            del self._silent[replica_id]

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._sent[replica_id] += 1
        if picks := self._picks.get(replica_id):
            picks.popleft()

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        if request := _envelope(pending_request):
            request.taken_by, call = replica_id.unique_id, request.call
            if call.affinity:
                self._prefixes.note(call.prefixes, call.affinity, replica_id.unique_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._sent[replica_id] = max(0, self._sent[replica_id] - 1)
        self._freed.set()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        for gone in (self._picks.keys() | self._sent.keys()) - self.curr_replicas.keys():
            self._picks.pop(gone, None)
            self._sent.pop(gone, None)
        self._freed.set()

    async def _backoff(self, attempt: int) -> None:
        # Serve would sleep through the moment at which a place comes free.
        self._freed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._compute_backoff_s(attempt)):
                await self._freed.wait()


def _envelope(request: PendingRequest) -> ReplicaRequest | None:
    return request.args[0] if request.args and isinstance(request.args[0], ReplicaRequest) else None


def _usable(replica: RunningReplica, request: ReplicaRequest) -> bool:
    name = replica.replica_id.unique_id
    return name not in request.avoid and request.states.get(name) != "restarting"
