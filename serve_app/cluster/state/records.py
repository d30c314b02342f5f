"""What replicas and ingresses tell each other through the board."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from serve_app.engine.calls import Facts

ReplicaState = Literal["starting", "failed", "ready", "asleep", "restarting", "stopped"]


def digest(args: Mapping[str, Any]) -> str:
    """Names one version of a model's config."""
    text = json.dumps(args, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Record(BaseModel):
    # Unknown fields are ignored, so that two releases can share a cluster during an upgrade.
    model_config = ConfigDict(frozen=True, extra="ignore")


class EngineProcess(Record):
    """One engine process, and what it was granted."""

    node: str
    """Its address."""
    node_id: str = ""
    pid: int | None = None
    build: str = ""
    threads: int = 0
    cores: tuple[int, ...] | None = None
    gpus: tuple[str, ...] = ()


class ReplicaReport(Record):
    """A replica's account of itself."""

    digest: str
    state: ReplicaState
    model: str = ""
    actor: str = ""
    node: str = ""
    """Ray's ids of its actor and node."""
    reason: str = ""
    members: tuple[EngineProcess, ...] = ()
    busy: int = 0
    queued: int = 0
    ready_at: float = 0.0
    last_used: float = 0.0
    starts: int = 0
    wakes: int = 0
    restarts: int = 0


class StartedConfig(Record):
    """The last config of a model that started. It outlives the replicas."""

    args: dict[str, Any]
    facts: Facts


class ReplicaCap(Record):
    """An order to a model to keep no more replicas than this, so that another gets room."""

    replicas: int
    claimant: str
    had: int
    """The claimant's replicas at the time. The order is lifted once it has more."""
    owner: str
    """The ingress replica that gave the order, and that lifts it."""


class SpareWorker(Record):
    """The idle worker that a node keeps for the next replica."""

    env: str
    """A digest of its runtime environment."""
    asked_at: float
    pid: int = 0
    """Zero until it has started."""


class ModelTraffic(Record):
    """One model's traffic through one ingress replica."""

    in_flight: int = 0
    requests: int = 0
    generated_tokens: int = 0


class Traffic(Record):
    models: dict[str, ModelTraffic]
    actor: str = ""
