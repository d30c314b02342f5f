"""Whether a replica's memory fits beside the others on a node. Ray counts only CPUs and GPUs."""

from collections.abc import Iterable

from serve_app.cluster.state.records import MemoryClaim, ReplicaReport
from serve_app.cluster.state.views import ClusterState, Node, Requirements
from serve_app.engine.hardware import resources
from serve_app.engine.options.plan import Plan
from serve_app.engine.sizing.sizer import on_this_node, with_spare_memory

# Ray kills workers on a node whose memory is fuller than this.
_MOST_OF_NODE = 0.95


def claim_for(plan: Plan) -> MemoryClaim:
    """A prompt cache that nobody asked for is only a ceiling, and keeps no model from starting."""
    spare = 0 if "prompt_cache" in plan.config.model_fields_set else plan.footprint.prompt_cache
    return MemoryClaim(
        needed=on_this_node(plan) - spare,
        spare=spare,
        node_total=resources.total_memory(),
        file=str(plan.weights),
        mapped=plan.footprint.mapped,
    )


def settled(plan: Plan, others: list[MemoryClaim]) -> tuple[Plan, MemoryClaim]:
    """The plan and its claim, with the prompt cache grown into what the others leave."""
    claim = claim_for(plan)
    taken = used([claim, *others]) + sum(each.spare for each in (claim, *others))
    grown = with_spare_memory(plan, int(claim.node_total * _MOST_OF_NODE) - taken, claim.node_total)
    return grown, claim.model_copy(update={"spare": on_this_node(grown) - claim.needed})


def held(reports: Iterable[ReplicaReport | None], node: str | None) -> list[MemoryClaim]:
    """The claims of the engines that run on a node, or are loading there."""
    return [r.claim for r in reports if r and r.node == node and r.claim and not r.claim.waiting]


def used(claims: Iterable[MemoryClaim]) -> int:
    own, files = 0, dict[str, int]()
    for claim in claims:
        own += claim.needed - claim.mapped
        files[claim.file] = max(claim.mapped, files.get(claim.file, 0))
    return own + sum(files.values())


def fits(claim: MemoryClaim, others: list[MemoryClaim]) -> bool:
    """One that is alone has passed its own check, and could wait for nothing."""
    return not others or used([claim, *others]) <= claim.node_total * _MOST_OF_NODE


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
