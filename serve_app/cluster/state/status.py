"""The cluster's state as the status document."""

from collections.abc import Iterator

from serve_app.api.status.document import (
    IngressStatus,
    ModelStatus,
    NodeStatus,
    Process,
    ReplicaStatus,
    Status,
    Totals,
)
from serve_app.cluster.state.views import ClusterState, ModelView, Node, ReplicaView


def status_of(cluster: ClusterState) -> Status:
    return Status(
        models=tuple(_model(view, cluster) for _, view in sorted(cluster.models.items())),
        ingresses=tuple(
            IngressStatus(name=name, running_replicas=sum(r.running for r in replicas))
            for name, replicas in sorted(cluster.ingresses.items())
        ),
        nodes=tuple(_node(node) for node in sorted(cluster.nodes, key=lambda node: node.id)),
        problems=tuple(sorted(set(_problems(cluster)))),
    )


def _problems(cluster: ClusterState) -> Iterator[str]:
    for traffic in cluster.traffic.values():
        yield from traffic.problems
    for model in cluster.models.values():
        for replica in model.replicas:
            yield from replica.report.problems if replica.report else ()


def _model(view: ModelView, cluster: ClusterState) -> ModelStatus:
    model = view.model
    usage = {
        ingress: traffic.models[view.name]
        for ingress, traffic in cluster.traffic.items()
        if view.name in traffic.models
    }
    return ModelStatus(
        name=view.name,
        state=model.state,
        reason=model.reason,
        gave_way_to=view.cap.claimant if view.cap else None,
        aliases=view.config.aliases,
        task=model.task,
        context=model.context,
        running_replicas=model.replicas,
        slots=model.replicas * model.slots,
        busy_slots=sum(r.report.busy for r in view.running if r.report),
        in_flight=sum(each.in_flight for each in usage.values()),
        totals={
            ingress: Totals(requests=each.requests, generated_tokens=each.generated_tokens)
            for ingress, each in usage.items()
        },
        replicas=tuple(_replica(r) for r in sorted(view.replicas, key=lambda r: (-r.age_s, r.id))),
    )


def _replica(view: ReplicaView) -> ReplicaStatus:
    report, state = view.report, _state(view)
    if report is None:
        return ReplicaStatus(id=view.id, state=state, node_id=view.node)
    return ReplicaStatus(
        id=view.id,
        state=state,
        reason=report.reason,
        outdated=view.outdated,
        node_id=view.node,
        busy_slots=report.busy,
        starts=report.starts,
        wakes=report.wakes,
        restarts=report.restarts,
        prompts_not_kept=report.prompts_not_kept,
        memory=report.memory,
        processes=tuple(Process.model_validate(member.model_dump()) for member in report.members),
    )


def _state(view: ReplicaView) -> str:
    if view.stopping:
        return "draining"
    if view.waits_for_memory:
        return "waiting"
    if view.report:
        return view.report.state
    if view.running:
        return "ready"
    return "starting" if view.node else "pending"


def _node(node: Node) -> NodeStatus:
    return NodeStatus(
        id=node.id,
        cpus=node.total.get("CPU", 0),
        free_cpus=node.available.get("CPU", 0),
        gpus=node.total.get("GPU", 0),
        free_gpus=node.available.get("GPU", 0),
    )
