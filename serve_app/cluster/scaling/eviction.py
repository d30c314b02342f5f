"""Which replicas to evict when another model, the claimant, waits for resources."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from serve_app.cluster.scaling import memory
from serve_app.cluster.state.records import ReplicaReport
from serve_app.cluster.state.views import ClusterState, ModelView, Node, ReplicaView, Requirements

IDLE_AFTER_S = 0.3
"""Longer than the gap between the requests of one busy client."""
STARTUP_S = 10.0
"""A replica still without a process after this long is taken not to be starting."""
RETIRE_AFTER_S = 3.0
_SLOWEST_STARTUP_S = 180.0


@dataclass(frozen=True)
class Demand:
    in_flight: int = 0
    last_used: float = 0.0
    pending_s: float = 0.0
    """How long the model has had a replica that no node could take."""


def lacks_resources(model: ModelView, demand: Demand) -> bool:
    if not model.pending or model.unplaceable or model.cap:
        return False
    updating = any(r.outdated for r in model.placed)
    waiting = demand.in_flight > len(model.placed) * model.model.slots
    return waiting or updating or len(model.placed) < model.min_replicas


def plan_eviction(
    claimant: ModelView, cluster: ClusterState, demands: Mapping[str, Demand], now: float
) -> dict[str, int]:
    """How many replicas each evicted model may keep. Empty if none should be evicted, or can be."""
    if waiter := next((r for r in claimant.pending if r.waits_for_memory), None):
        return _caps(_memory_victims(waiter, claimant, cluster, demands, now), cluster)
    overdue = demands[claimant.name].pending_s > STARTUP_S
    need, ready = claimant.need, _nodes_with_capacity(claimant, cluster, overdue)
    if _enough(need, ready):
        return {}
    others = [n for n in cluster.nodes if need.further.suits(n) and n not in ready]
    plans = [
        (n, plan) for n in others if (plan := _victims(n, claimant, cluster, demands, now, overdue))
    ]
    if not _enough(need, ready + [node for node, _ in plans]):
        return {}
    # One node is cleared at a time. A replica's first node must match `node_labels`, so it leads.
    has_first = any(map(need.suits, ready))
    useful = [plan for node, plan in plans if has_first or need.suits(node)]
    best = min(useful, key=lambda plan: (max(cost for cost, _ in plan), len(plan)))
    caps = _caps([model for _, model in best], cluster)
    # A model that only wants one replica more would take the resources as they come free.
    for other in cluster.models.values():
        growing = other.pending and len(other.placed) >= max(1, other.min_replicas)
        if growing and other.evictable and other is not claimant and not claimant.placed:
            caps.setdefault(other.name, len(other.placed))
    return caps


def to_retire(model: ModelView, demand: Demand, cluster: ClusterState) -> ReplicaView | None:
    """The old replica that must stop first, because its replacement can't start beside it."""
    old = [r for r in model.running if r.outdated]
    moving = any(r.stopping for r in model.replicas) or not all(r.running for r in model.placed)
    if not old or moving or not model.pending or model.unplaceable:
        return None
    # This stops a replica that serves, so the replacement is given far longer to prove slow.
    overdue = demand.pending_s > _SLOWEST_STARTUP_S
    if demand.pending_s < RETIRE_AFTER_S:
        return None
    if full := {r.node for r in model.pending if r.waits_for_memory}:
        return next((r for r in old if r.node in full), None)
    if _enough(model.need, _nodes_with_capacity(model, cluster, overdue)):
        return None
    suitable = {node.id for node in cluster.nodes if model.need.suits(node)}
    return min(old, key=lambda r: (r.node not in suitable, r.report.busy if r.report else 0, r.id))


def _caps(victims: list[ModelView], cluster: ClusterState) -> dict[str, int]:
    taken = Counter(model.name for model in victims)
    return {name: cluster.models[name].kept - count for name, count in taken.items()}


def _enough(need: Requirements, nodes: list[Node]) -> bool:
    return len(nodes) >= need.nodes and any(map(need.suits, nodes))


def _nodes_with_capacity(model: ModelView, cluster: ClusterState, overdue: bool) -> list[Node]:
    """The nodes that could take a replica of the model, or a part of one that spans nodes."""
    need = model.need
    nodes = [
        n
        for n in cluster.nodes
        if need.further.suits(n) and need.within(_free(n, cluster, overdue))
    ]
    if overdue and 0 < need.resources.get("GPU", 0) < 1:
        # Parts of several GPUs add up to a figure that no replica can use.
        stopping = [r for m in cluster.models.values() for r in m.replicas if r.stopping]
        return [node for node in nodes if any(node.id in r.nodes for r in stopping)]
    return nodes


def _free(node: Node, cluster: ClusterState, overdue: bool) -> dict[str, float]:
    """What the node will have once its stopping replicas are gone.

    Ray's own figure also counts a replica whose process is still starting, which may be the
    claimant's. So it is believed only once that start must be over.
    """
    free = dict(node.available if overdue else node.total)
    for model in cluster.models.values():
        here = [r for r in model.replicas if node.id in r.nodes]
        count = sum(r.stopping for r in here) if overdue else -sum(not r.stopping for r in here)
        for name, amount in model.need.resources.items():
            free[name] = free.get(name, 0) + count * amount
    return free


Cost = tuple[bool, float]
"""Whether a model is busy, and when it was last used."""


def _victims(
    node: Node,
    claimant: ModelView,
    cluster: ClusterState,
    demands: Mapping[str, Demand],
    now: float,
    overdue: bool,
) -> list[tuple[Cost, ModelView]]:
    """The replicas whose eviction frees enough on this node, at the least cost."""
    offers = []
    for model in cluster.models.values():
        if model is claimant or not model.evictable:
            continue
        cost = _cost(model, demands.get(model.name, Demand()), claimant, demands, now)
        here = sum(node.id in r.nodes for r in model.placed)
        if cost is not None:
            offers += [(cost, model)] * min(here, model.kept - model.min_replicas)

    free, plan = _free(node, cluster, overdue), []
    needed = claimant.need.resources
    for cost, model in sorted(offers, key=lambda offer: offer[0]):
        # If the totals suffice and the replica still waits, no single GPU has enough free.
        short = [r for r, n in needed.items() if free.get(r, 0) + 1e-6 < n]
        short = short or ["GPU" if "GPU" in needed else "CPU"]
        if not any(model.need.resources.get(name) for name in short):
            continue
        plan.append((cost, model))
        for name, amount in model.need.resources.items():
            free[name] = free.get(name, 0) + amount
        if claimant.need.within(free):
            return plan
    return []


def _memory_victims(
    waiter: ReplicaView,
    claimant: ModelView,
    cluster: ClusterState,
    demands: Mapping[str, Demand],
    now: float,
) -> list[ModelView]:
    """The replicas whose eviction frees enough memory on the waiter's node, at the least cost."""
    assert waiter.report and waiter.report.claim
    staying: dict[str, ReplicaReport | None] = {}
    offers = []
    for model in cluster.models.values():
        here = {r.id: r.report for r in model.placed if memory.held([r.report], waiter.node)}
        staying |= here
        cost = _cost(model, demands.get(model.name, Demand()), claimant, demands, now)
        if cost is not None and model.evictable and model is not claimant:
            spare = max(0, model.kept - model.min_replicas)
            offers += [(cost, replica, model) for replica in list(here)[:spare]]
    victims: list[ModelView] = []
    offers.sort(key=lambda offer: offer[0], reverse=True)
    while not memory.fits(waiter.report.claim, memory.held(staying.values(), waiter.node)):
        if not offers:
            return []
        _, replica, model = offers.pop()
        del staying[replica]
        victims.append(model)
    return victims


def _cost(
    model: ModelView, demand: Demand, claimant: ModelView, demands: Mapping[str, Demand], now: float
) -> Cost | None:
    """What evicting a replica of this model costs, or None if it must not be evicted yet."""
    reports = [r.report for r in model.placed if r.report]
    last_used = max([demand.last_used, *(report.last_used for report in reports)])
    working = demand.in_flight or any(report.busy or report.queued for report in reports)
    if model.model.state == "failed":
        return False, last_used
    # A model that is loading stays, or two slow models could evict each other for ever.
    if not model.running and any(r.age_s < model.config.load_timeout_s for r in model.placed):
        return None
    if not working and now - last_used >= IDLE_AFTER_S:
        return False, last_used
    if claimant.placed:
        return None  # The claimant is being served, only more slowly.
    # A busy model stays for `switch_after_s`, or two models would do nothing but load.
    turn_s = claimant.config.switch_after_s
    served_s = now - min((report.ready_at for report in reports if report.ready_at), default=now)
    has_others = model.kept > 1
    if demands[claimant.name].pending_s >= turn_s and (
        has_others or served_s >= turn_s or not model.running
    ):
        return True, last_used
    return None
