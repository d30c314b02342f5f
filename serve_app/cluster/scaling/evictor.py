"""Decides, at each poll, which caps to set and lift so that a waiting model gets resources."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from serve_app.cluster.scaling.eviction import (
    STARTUP_S,
    Demand,
    lacks_resources,
    plan_eviction,
    to_retire,
)
from serve_app.cluster.state.records import ReplicaCap
from serve_app.cluster.state.views import ClusterState, ModelView


@dataclass(frozen=True)
class Decisions:
    lifted: list[str]
    """The models whose caps are no longer needed."""
    caps: dict[str, ReplicaCap] = field(default_factory=dict)
    """By model. Each is new, or lower than the one that the model has."""
    retired: list[str] = field(default_factory=list)
    """The outdated replicas that must stop before their replacements can start."""


class Evictor:
    """One runs in each ingress replica. They see the same state, and so decide alike."""

    def __init__(self, owner: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._owner = owner
        self._clock = clock
        self._pending_since: dict[str, float] = {}
        self._obeyed_since: dict[str, float] = {}

    def decide(self, cluster: ClusterState, local: Mapping[str, Demand], now: float) -> Decisions:
        """`local` is the demand that this ingress replica sees, and `now` the time of day."""
        demands = self._demands(cluster, local, self._clock())
        decided = Decisions(self._to_lift(cluster, demands, self._clock()))
        claimants = [m for m in cluster.models.values() if lacks_resources(m, demands[m.name])]
        for claimant in sorted(claimants, key=lambda m: -demands[m.name].pending_s):
            if any(_being_evicted(model, claimant.name) for model in cluster.models.values()):
                continue
            caps, had = plan_eviction(claimant, cluster, demands, now), len(claimant.placed)
            for name, replicas in caps.items():
                standing = None if name in decided.lifted else cluster.models[name].cap
                if standing is None or replicas < standing.replicas:
                    cap = ReplicaCap(
                        replicas=replicas, claimant=claimant.name, had=had, owner=self._owner
                    )
                    decided.caps.setdefault(name, cap)
            if not caps and (old := to_retire(claimant, demands[claimant.name], cluster)):
                decided.retired.append(old.id)
        return decided

    def _demands(
        self, cluster: ClusterState, local: Mapping[str, Demand], now: float
    ) -> dict[str, Demand]:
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

    def _to_lift(
        self, cluster: ClusterState, demands: Mapping[str, Demand], now: float
    ) -> list[str]:
        lifted, obeyed = [], {}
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
                # Something outside Drover took the resources that came free.
                or now - obeyed.get(model.name, now) > 2 * STARTUP_S
            ):
                lifted.append(model.name)
        self._obeyed_since = obeyed
        return lifted


def _being_evicted(model: ModelView, claimant: str) -> bool:
    """Whether a cap that was set for the claimant has yet to take effect."""
    cap = model.cap
    if cap is None or cap.claimant != claimant:
        return False
    # Serve lowers the target a moment before it stops the replica.
    return model.kept > cap.replicas or (
        len(model.placed) > model.kept and not any(r.outdated for r in model.placed)
    )
