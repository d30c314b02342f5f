"""Whether a replica's memory fits beside the others on a node. Ray counts only CPUs and GPUs."""

from collections.abc import Iterable

from serve_app.cluster.state.records import MemoryClaim, ReplicaReport
from serve_app.cluster.state.views import ClusterState, Node, Requirements
from serve_app.engine.hardware import resources
from serve_app.engine.options.plan import Plan
from serve_app.engine.sizing.sizer import on_this_node


def claim_for(plan: Plan) -> MemoryClaim:
    return MemoryClaim(
        needed=on_this_node(plan),
        node_total=resources.total_memory(),
        file=str(plan.weights),
        mapped=plan.footprint.mapped if plan.config.nodes == 1 else 0,
    )


def held(reports: Iterable[ReplicaReport | None], node: str | None) -> list[MemoryClaim]:
    """The claims of the engines that run on a node, or are loading there."""
    return [r.claim for r in reports if r and r.node == node and r.claim and not r.claim.waiting]


def used(claims: Iterable[MemoryClaim]) -> int:
    own, files = 0, dict[str, int]()
    for claim in claims:
        own += claim.needed - claim.mapped
        files[claim.file] = max(claim.mapped, files.get(claim.file, 0))
    return own + sum(files.values())


def fits(claim: MemoryClaim, others: Iterable[MemoryClaim]) -> bool:
    return used([claim, *others]) <= claim.node_total


def unclaimed(claim: MemoryClaim, others: list[MemoryClaim]) -> int:
    return claim.node_total - used([claim, *others]) - sum(other.spare for other in others)


def room_elsewhere(needed: int, need: Requirements, here: str, cluster: ClusterState) -> bool:
    """Whether another node could take the replica now."""
    reports = [r.report for model in cluster.models.values() for r in model.replicas]
    return any(
        needed + used(held(reports, node.id)) <= _memory(node)
        for node in cluster.nodes
        if node.id != here and need.suits(node) and need.within(node.available)
    )


def _memory(node: Node) -> float:
    # Ray divides what was free when the node started between these two.
    return node.total.get("memory", 0) + node.total.get("object_store_memory", 0)
