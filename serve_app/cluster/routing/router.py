"""Serve's request router for a model. It gathers the facts, and `ranking.py` decides."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

from serve_app.cluster.ray_compat.handles import BaseRouter
from serve_app.cluster.routing.messages import ReplicaRequest
from serve_app.cluster.routing.ranking import Candidate, PrefixIndex, choose, suitable

_PICK_LIFE_S = 0.05
_PROBED = 4
_SILENCE_S = 0.25


class CacheRouter(BaseRouter):
    def initialize_state(self, **kwargs: Any) -> None:
        super().initialize_state(**kwargs)
        self._prefixes = PrefixIndex()
        self._sent: Counter[ReplicaID] = Counter()
        self._picks: defaultdict[ReplicaID, deque[float]] = defaultdict(deque)
        self._silent: dict[ReplicaID, asyncio.Task[None]] = {}
        """The replicas that failed a call, until they answer a probe."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        request = _replica_request(pending_request)
        if request is None:
            return [candidate_replicas]

        replicas = {
            r.replica_id.unique_id: r
            for r in candidate_replicas
            if r.replica_id not in self._silent
        }
        if not replicas:
            return [candidate_replicas]  # Serve probes each before it sends anything.
        call = request.call
        preferred = self._prefixes.prefer(replicas, call.prefixes, call.affinity or call.request_id)
        if request.several_ingresses and len(replicas) > 1:
            # Other ingress replicas send calls too, so only the replicas know their load.
            await self.probe([replicas[r] for r in preferred.order[:_PROBED]], 0)
        ranked = [self._candidate(replicas[r], request) for r in preferred.order]
        best = choose(ranked, preferred.own_cache, request.slots, request.avoid)
        chosen = replicas[best.id]
        if best.load >= chosen.max_ongoing_requests:
            # That replica is full, so the call goes to whichever has capacity first.
            return [[replicas[c.id] for c in ranked if c is best or suitable(c, request.avoid)]]
        self._picks[chosen.replica_id].append(time.monotonic())
        return [[chosen]]

    def _candidate(self, replica: RunningReplica, request: ReplicaRequest) -> Candidate:
        key = replica.replica_id
        load = self.replica_queue_len_cache.get(key)
        if load is None:
            # Serve's figure has expired. A guess saves a probe, and the replica corrects it.
            load = self._sent[key]
            self.replica_queue_len_cache.update(key, load)
        # A burst is routed before any of it is sent, so picks count as load until then.
        picks = self._picks[key]
        while picks and time.monotonic() - picks[0] > _PICK_LIFE_S:
            picks.popleft()
        state = request.unready.get(key.unique_id, "ready")
        unread = request.unread_tokens.get(key.unique_id, 0)
        return Candidate(key.unique_id, load + len(picks), state, unread)

    def on_replica_actor_unavailable(self, replica_id: ReplicaID) -> None:
        # A dead replica has no load, so it would attract every call until Serve removes it.
        super().on_replica_actor_unavailable(replica_id)
        if replica_id not in self._silent:
            self._silent[replica_id] = asyncio.create_task(self._await_answer(replica_id))

    async def _await_answer(self, replica_id: ReplicaID) -> None:
        try:
            while replica := self.curr_replicas.get(replica_id):
                await asyncio.sleep(_SILENCE_S)
                if await self.probe([replica], 4) != [None]:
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
        super().on_request_routed(pending_request, replica_id, result)
        if (request := _replica_request(pending_request)) and request.call.affinity:
            self._prefixes.note(request.call.prefixes, request.call.affinity, replica_id.unique_id)

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._sent[replica_id] = max(0, self._sent[replica_id] - 1)
        super().on_request_completed(replica_id, internal_request_id)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        for gone in (self._picks.keys() | self._sent.keys()) - self.curr_replicas.keys():
            self._picks.pop(gone, None)
            self._sent.pop(gone, None)


def _replica_request(request: PendingRequest) -> ReplicaRequest | None:
    return request.args[0] if request.args and isinstance(request.args[0], ReplicaRequest) else None
