"""The status document."""

from typing import Self

from pydantic import BaseModel, ConfigDict


class _Part(BaseModel):
    # Unknown fields and states pass, so that one release can read another's document.
    model_config = ConfigDict(frozen=True, extra="ignore")


class Process(_Part):
    """One engine process. A replica that spans nodes has several."""

    node: str
    """Its address."""
    pid: int | None = None
    build: str = ""
    threads: int = 0
    cores: tuple[int, ...] | None = None
    """None when it is not pinned."""
    gpus: tuple[str, ...] = ()


class Memory(_Part):
    """A replica's bytes while it is awake, by the engine's estimate."""

    host: int = 0
    gpu: int = 0
    spilled: int = 0
    """What runs on the CPU because the GPUs are full."""


class ReplicaStatus(_Part):
    id: str
    state: str
    reason: str = ""
    outdated: bool = False
    """It runs an earlier config of its model."""
    node_id: str | None = None
    busy_slots: int = 0
    starts: int = 0
    wakes: int = 0
    restarts: int = 0
    prompts_not_kept: int = 0
    """Conversations that did not fit `prompt_cache`."""
    memory: Memory | None = None
    processes: tuple[Process, ...] = ()


class Totals(_Part):
    """Requests that have ended, since one ingress replica started."""

    requests: int = 0
    generated_tokens: int = 0


class ModelStatus(_Part):
    name: str
    state: str
    reason: str = ""
    gave_way_to: str | None = None
    aliases: tuple[str, ...] = ()
    task: str | None = None
    context: int | None = None
    running_replicas: int = 0
    slots: int = 0
    """Of all running replicas together."""
    busy_slots: int = 0
    in_flight: int = 0
    totals: dict[str, Totals] = {}
    """By ingress replica. Their sum falls when one leaves, so take differences of each."""
    replicas: tuple[ReplicaStatus, ...] = ()


class NodeStatus(_Part):
    id: str
    cpus: float = 0
    free_cpus: float = 0
    gpus: float = 0
    free_gpus: float = 0


class IngressStatus(_Part):
    name: str
    running_replicas: int


class Status(_Part):
    version: int = 1
    state: str = "running"
    """Only `drover status` can tell that the server is `starting` or `stopping`."""
    reason: str = ""
    age_s: float = 0
    """How long ago Serve's controller gave this."""
    problems: tuple[str, ...] = ()
    """Lasting faults that the service carries on past."""
    models: tuple[ModelStatus, ...]
    ingresses: tuple[IngressStatus, ...] = ()
    nodes: tuple[NodeStatus, ...] = ()

    def limited_to(self, names: frozenset[str]) -> Self:
        """These models, by name or alias, and nothing of the cluster around them."""
        mine = [m for m in self.models if not names.isdisjoint((m.name, *m.aliases))]
        visible = {None, *(model.name for model in mine)}
        models = tuple(m if m.gave_way_to in visible else _without_claimant(m) for m in mine)
        return self.model_copy(update={"models": models, "ingresses": (), "nodes": ()})


def _without_claimant(model: ModelStatus) -> ModelStatus:
    reason = model.reason
    if reason.endswith(named := f" {model.gave_way_to}"):
        reason = f"{reason.removesuffix(named)} another model"
    return model.model_copy(update={"reason": reason, "gave_way_to": None})
