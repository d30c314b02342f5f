"""The models, replicas and nodes of a cluster at one moment, and what state each model is in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from serve_app.api.backend import ModelInfo, State
from serve_app.cluster.state.records import ReplicaCap, ReplicaReport, Traffic
from serve_app.config.model import ModelConfig
from serve_app.engine.calls import Facts

ACCELERATOR_LABEL = "ray.io/accelerator-type"
_PROCESS_START_S = 8


@dataclass(frozen=True)
class Node:
    id: str
    total: Mapping[str, float]
    available: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    address: str = ""


@dataclass(frozen=True)
class Requirements:
    """What one replica takes from its node."""

    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    nodes: int = 1

    @classmethod
    def of(cls, config: ModelConfig) -> "Requirements":
        resources = {"CPU": config.cpus} | ({"GPU": config.gpus} if config.gpus else {})
        accelerator = config.accelerator_type
        return cls(
            resources,
            config.node_labels | ({ACCELERATOR_LABEL: accelerator} if accelerator else {}),
            config.nodes,
        )

    @property
    def further(self) -> "Requirements":
        """What it takes from each node after the first."""
        labels = {k: v for k, v in self.labels.items() if k == ACCELERATOR_LABEL}
        return Requirements(self.resources, labels)

    def suits(self, node: Node) -> bool:
        labelled = all(_matches(node.labels.get(k), v) for k, v in self.labels.items())
        return labelled and self.within(node.total)

    def within(self, amounts: Mapping[str, float]) -> bool:
        return all(amounts.get(name, 0) + 1e-6 >= n for name, n in self.resources.items())

    def __str__(self) -> str:
        parts = [f"{n:g} {name}" for name, n in self.resources.items()]
        return " and ".join(parts + [f"the label {k}={v}" for k, v in self.labels.items()])


def _matches(value: str | None, selector: str) -> bool:
    """Ray's label selectors: `a`, `in(a,b)`, and either after `!`."""
    plain = selector.removeprefix("!")
    options = plain[3:-1].split(",") if plain.startswith("in(") else [plain]
    return (value in [option.strip() for option in options]) != selector.startswith("!")


@dataclass(frozen=True)
class ReplicaView:
    id: str
    running: bool = False
    stopping: bool = False
    outdated: bool = False
    node: str | None = None
    """None until Ray has scheduled it and started its process."""
    actor: str | None = None
    report: ReplicaReport | None = None
    age_s: float = 0.0

    @property
    def waits_for_memory(self) -> bool:
        return bool(self.report and self.report.claim and self.report.claim.waiting)

    @property
    def nodes(self) -> set[str | None]:
        """Its own node, and the further nodes of a model with `nodes` above 1."""
        return {
            self.node,
            *(member.node_id for member in (self.report.members if self.report else ())),
        }


@dataclass(frozen=True)
class ModelView:
    name: str
    config: ModelConfig
    digest: str
    """Of its deployed config. Empty until one has been built."""
    need: Requirements
    replicas: tuple[ReplicaView, ...] = ()
    facts: Facts | None = None
    target: int | None = None
    """How many replicas Serve is aiming for."""
    min_replicas: int = 0
    evictable: bool = True
    """Whether it runs Drover's policy, which obeys caps."""
    listed: bool = True
    """False while Serve shows no deployments for it."""
    failure: str = ""
    """Why Serve itself gave up on it."""
    unplaceable: str = ""
    """Why no node of this cluster could ever run it."""
    cap: ReplicaCap | None = None
    created: int = 0
    worker_env: str = ""
    """Its replicas can start in a spare worker whose environment has this digest."""

    @cached_property
    def running(self) -> list[ReplicaView]:
        return [r for r in self.replicas if r.running]

    @cached_property
    def placed(self) -> list[ReplicaView]:
        """The replicas that have a node and its memory, whether they serve yet or not."""
        return [r for r in self.replicas if r.node and not r.stopping and not r.waits_for_memory]

    @cached_property
    def pending(self) -> list[ReplicaView]:
        return [r for r in self.replicas if (not r.node or r.waits_for_memory) and not r.stopping]

    @cached_property
    def unready(self) -> dict[str, str]:
        """The running replicas that can't start a call at once, and why."""
        reported = [(r, r.report.state) for r in self.running if r.report]
        states = {r.id: "restarting" if r.waits_for_memory else state for r, state in reported}
        return {
            r: "asleep" if s in ("asleep", "starting") else "restarting"
            for r, s in states.items()
            if s != "ready"
        }

    def to_avoid(self, failed: frozenset[str], revision: str) -> frozenset[str]:
        """For a call that `failed` replicas have lost, and that may need one `revision`."""
        if not revision:
            return failed
        others = {r.id for r in self.running if r.report and r.report.revision != revision}
        # A replica that has lost the call once is still better than one that must refuse it.
        untried = {r.id for r in self.running} - others - failed
        return frozenset(others | failed if untried else others)

    @property
    def kept(self) -> int:
        """Its placed replicas, less the extra ones of an update, which no cap would stop."""
        return len(self.placed) if self.target is None else min(len(self.placed), self.target)

    @property
    def at_zero(self) -> bool:
        """It has no replica only because nothing has asked for one."""
        return self.listed and not (
            self.replicas or self.min_replicas or self.evicted or self.failure
        )

    @property
    def evicted(self) -> bool:
        """It may keep no replica. Its calls wait in the ingress, or Serve would start one."""
        return self.cap is not None and self.cap.replicas == 0

    @cached_property
    def model(self) -> ModelInfo:
        state, reason = self._state()
        return ModelInfo(
            self.name, self.config, state, reason, len(self.running), self.facts, self.created
        )

    def _state(self) -> tuple[State, str]:
        failed = [r.report for r in self.placed if r.report and r.report.state == "failed"]
        trouble = (failed[0].reason or "no reason was given") if failed else self.failure
        running = [r for r in self.running if not r.waits_for_memory]
        serving = {r.report.state if r.report else "ready" for r in running} - {"failed"}
        if serving:
            if "ready" in serving or "asleep" not in serving:
                notes = (r.report.reason for r in running if r.report and r.report.state == "ready")
                return "ready", trouble or self.unplaceable or max(notes, default="")
            return "asleep", trouble or "the next request wakes it"
        if loading := [r for r in self.placed if not r.report or r.report.state != "failed"]:
            return "starting", loading[0].report.reason if loading[0].report else ""
        if trouble:
            return "failed", trouble
        if short := [r.report for r in self.pending if r.report and r.waits_for_memory]:
            return "waiting", short[0].reason
        if self.unplaceable or any(r.age_s > _PROCESS_START_S for r in self.pending):
            return "waiting", self.unplaceable or f"waiting for a node with {self.need} free"
        if self.cap:
            return "idle", f"it gave its place to {self.cap.claimant}"
        return (
            ("starting", "")
            if self.min_replicas or self.pending
            else ("idle", "the next request starts it")
        )


@dataclass(frozen=True)
class ClusterState:
    models: Mapping[str, ModelView] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()
    host: str = ""
    port: int = 0
    ingresses: Mapping[str, tuple[ReplicaView, ...]] = field(default_factory=dict)
    """By application."""
    traffic: Mapping[str, Traffic] = field(default_factory=dict)
    stale_keys: tuple[str, ...] = ()
    """Keys in Ray's store that belong to nothing alive."""
    actors: frozenset[str] = frozenset()
    """The actor of every model replica, those of deleted models that still drain included."""
    deleting: tuple[str, ...] = ()
    """The applications that Serve is deleting."""
    proxy_on_every_node: bool = False

    def can_use_spare(self, node_id: str, env: str) -> bool:
        """Whether a model at zero could start in a spare worker on this node, with this `env`."""
        here = [node for node in self.nodes if node.id == node_id]
        return any(
            model.at_zero and model.worker_env == env and any(map(model.need.suits, here))
            for model in self.models.values()
        )


def unplaceable(need: Requirements, nodes: tuple[Node, ...]) -> str:
    if not any(need.suits(node) for node in nodes):
        most = {r: max((n.total.get(r, 0) for n in nodes), default=0) for r in need.resources}
        return (
            f"no node has {need}; the most on any node is {Requirements(most)}. "
            "Lower `cpus` or `gpus`, check `node_labels` and `accelerator_type`, or add such a node"
        )
    large = sum(need.further.suits(node) for node in nodes)
    if large < need.nodes:
        return (
            f"`nodes: {need.nodes}` needs that many nodes with {need.further} each, "
            f"and the cluster has {large}. Add nodes or lower `nodes`"
        )
    return ""


def overbooked(cluster: ClusterState) -> str:
    """Why the models' minimums can't all run, if their sum is more than the cluster has."""
    for resource in ("CPU", "GPU"):
        asked = {
            model.name: model.min_replicas
            * model.need.nodes
            * model.need.resources.get(resource, 0)
            for model in cluster.models.values()
            if model.listed and not model.unplaceable
        }
        total = sum(node.total.get(resource, 0) for node in cluster.nodes)
        if sum(asked.values()) > total + 1e-6:
            shares = ", ".join(f"{name} {amount:g}" for name, amount in asked.items() if amount)
            return (
                f"the models' min_replicas need {sum(asked.values()):g} {resource} ({shares}), and "
                f"the cluster has {total:g}. Lower `{resource.lower()}s`, or set "
                "`autoscaling: {min_replicas: 0}` so that models take turns"
            )
    return ""
