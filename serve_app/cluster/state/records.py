"""What replicas and ingresses tell each other through Ray's key-value store."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from serve_app.api.status.document import Memory, Process
from serve_app.engine.calls import Facts

ReplicaState = Literal["starting", "failed", "ready", "asleep", "restarting", "stopped"]

# Each key is one of these and a name. Another release may read them, so their spelling is fixed.
REPORT, STARTED, CAP, TRAFFIC = "card/", "proven/", "cap/", "traffic/"
RETIRE, SPARE, PIN, MOVES = "retire/", "spare/", "pin/", "moves/"
LOCAL_SECRET = "server/local-secret"
REMEMBERED = "server/remembered"
"""Holds the file in which a server with no config keeps its applications."""

WORKER_ENV_VARIABLE = "_DROVER_WORKER_ENV"
"""Holds a digest of the runtime environment, in workers that a spare worker can stand in for."""
POLICY = "serve_app.cluster.scaling.policy:Policy"


def digest(args: Mapping[str, Any]) -> str:
    """Names one version of a model's config, or of a runtime environment."""
    text = json.dumps(args, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Stored(BaseModel):
    # Unknown fields are ignored, so that two releases can share a cluster during an upgrade.
    model_config = ConfigDict(frozen=True, extra="ignore")


class Record(Stored):
    """What one key holds. A reader passes over a record of another version."""

    version: Literal[1] = 1


class EngineProcess(Process):
    node_id: str = ""


class MemoryClaim(Stored):
    """What a replica's engine takes of its node's memory, or waits for."""

    needed: int
    node_total: int
    file: str = ""
    mapped: int = 0
    """The part of `needed` that it shares with the other replicas that map this `file`."""
    spare: int = 0
    """What its default prompt cache may take beyond `needed`. It stops no other replica."""
    waiting: bool = False


class ReplicaReport(Record):
    """What a replica says of itself."""

    digest: str
    """Of the config that it runs."""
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
    prompts_not_kept: int = 0
    memory: Memory | None = None
    claim: MemoryClaim | None = None
    """None while it has no engine and waits for no memory."""
    revision: str = ""
    protocol: int = 0
    problems: tuple[str, ...] = ()


class StartedConfig(Record):
    """The last config of a model that started. It outlives the replicas."""

    args: dict[str, Any]
    facts: Facts


class ReplicaCap(Record):
    """A model may keep only this many replicas, so that the `claimant` model can start one."""

    replicas: int
    claimant: str
    had: int
    """How many replicas the claimant had then. The cap is lifted once it has more."""
    owner: str
    """The ingress replica that set the cap, and that lifts it."""


class SpareWorker(Record):
    """The idle worker that a node keeps for the next replica."""

    env: str
    """A digest of its runtime environment."""
    asked_at: float
    pid: int = 0
    """Zero until it has started."""


class ModelTraffic(Stored):
    """One model's traffic through one ingress replica."""

    in_flight: int = 0
    requests: int = 0
    generated_tokens: int = 0


class Traffic(Record):
    models: dict[str, ModelTraffic]
    actor: str = ""
    protocol: int = 0
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class StoredState:
    reports: dict[str, ReplicaReport] = field(default_factory=dict)
    """By replica id."""
    started: dict[str, StartedConfig] = field(default_factory=dict)
    """By model."""
    caps: dict[str, ReplicaCap] = field(default_factory=dict)
    """By the model that is being evicted."""
    traffic: dict[str, Traffic] = field(default_factory=dict)
    """By ingress replica id."""
    keys: tuple[str, ...] = ()
