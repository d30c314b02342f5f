"""Gives and lifts the orders that move places from one model to another."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace

from serve_app.cluster.scaling.eviction import (
    STARTUP_S,
    Demand,
    lacks_resources,
    plan_eviction,
    to_retire,
)
from serve_app.cluster.state import gcs_store
from serve_app.cluster.state.records import ReplicaCap
from serve_app.cluster.state.views import ClusterState, ModelView

logger = logging.getLogger("drover.scaling")


class Evictor:
    """One runs in each ingress replica. They decide alike, and the first order stands."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._pending_since: dict[str, float] = {}
        self._obeyed_since: dict[str, float] = {}

    def step(self, cluster: ClusterState, local: Mapping[str, Demand]) -> bool:
        """Blocks. Returns whether an order changed, and so whether to look again at once."""
        demands = self._demands(cluster, local)
        changed = self._lift(cluster, demands)
        claimants = [m for m in cluster.models.values() if lacks_resources(m, demands[m.name])]
        for claimant in sorted(claimants, key=lambda m: -demands[m.name].pending_s):
            if any(_giving_way(model, claimant.name) for model in cluster.models.values()):
                continue
            caps = plan_eviction(claimant, cluster, demands, time.time())
            for name, replicas in caps.items():
                standing = cluster.models[name].cap
                lower = standing is not None and replicas < standing.replicas
                had = len(claimant.placed)
                order = ReplicaCap(
                    replicas=replicas, claimant=claimant.name, had=had, owner=self._owner
                )
                if gcs_store.put(f"cap/{name}", order, overwrite=lower) or lower:
                    logger.info("%s keeps %d replicas, for %s", name, replicas, claimant.name)
                    changed = True
            if not caps and (old := to_retire(claimant, demands[claimant.name], cluster)):
                gcs_store.put(f"retire/{old.id}", "its replacement has no room to start beside it")
        return changed

    def _demands(self, cluster: ClusterState, local: Mapping[str, Demand]) -> dict[str, Demand]:
        now = time.monotonic()
        pending = [r.id for model in cluster.models.values() for r in model.pending]
        self._pending_since = {r: self._pending_since.get(r, now) for r in pending}
        others = [traffic for owner, traffic in cluster.traffic.items() if owner != self._owner]
        demands = {}
        for name, model in cluster.models.items():
            own = local.get(name, Demand())
            elsewhere = sum(t.models[name].in_flight for t in others if name in t.models)
            since = min((self._pending_since[r.id] for r in model.pending), default=now)
            demands[name] = replace(own, in_flight=own.in_flight + elsewhere, pending_s=now - since)
        return demands

    def _lift(self, cluster: ClusterState, demands: Mapping[str, Demand]) -> bool:
        now, lifted, obeyed = time.monotonic(), False, {}
        for model in cluster.models.values():
            if model.cap is None or model.cap.owner != self._owner:
                continue
            if model.kept <= model.cap.replicas and not any(r.stopping for r in model.replicas):
                obeyed[model.name] = self._obeyed_since.get(model.name, now)
            claimant = cluster.models.get(model.cap.claimant)
            if (
                claimant is None
                or len(claimant.placed) > model.cap.had
                or not lacks_resources(claimant, demands[claimant.name])
                # Something outside Drover took the place.
                or now - obeyed.get(model.name, now) > 2 * STARTUP_S
            ):
                gcs_store.remove(f"cap/{model.name}")
                lifted = True
        self._obeyed_since = obeyed
        return lifted


def _giving_way(model: ModelView, claimant: str) -> bool:
    """Whether an order of the claimant's has yet to take effect."""
    cap = model.cap
    if cap is None or cap.claimant != claimant:
        return False
    # Serve lowers the target a moment before it stops the replica.
    return model.kept > cap.replicas or (
        len(model.placed) > model.kept and not any(r.outdated for r in model.placed)
    )
