"""What passes between the API and an engine, wherever that engine runs."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from serve_app.config.model import Task

BACKGROUND_WEIGHT = 1 / 16
"""Of a key's batch work, beside its other work. It is above zero so that batches never starve."""
SPARE_CALLS = 2
"""Places on each replica that the ingress keeps for keys below their share."""


@dataclass(frozen=True, slots=True)
class Facts:
    """What a started engine confirmed about its model."""

    task: Task
    context: int
    slots: int
    vocab_size: int
    build: str
    tools: bool = False
    infill: bool = False
    vision: bool = False
    architecture: str = ""
    quantisation: str = ""
    parameters: int = 0
    size: int = 0
    """Of the weights, in bytes."""
    dimensions: int = 0
    temperature: float = 0.8
    top_p: float = 0.95
    """What the engine samples with when a request does not say."""
    template: dict[str, Any] = field(default_factory=dict)
    """What the engine's /props says of the chat template."""
    revision: str = ""
    """A digest of the weights and the template. Only an engine with the same continues a reply."""


def accepted_calls(slots: int) -> int:
    """How many calls a replica takes at once. A short queue refills a slot without delay."""
    return 2 * slots + SPARE_CALLS


def json_object(body: bytes) -> dict[str, Any]:
    """It is empty if the body is anything else."""
    with suppress(ValueError):
        if isinstance(value := orjson.loads(body), dict):
            return value
    return {}


class Flow(NamedTuple):
    """The calls that have one share of a model between them."""

    key: str
    background: bool


@dataclass(frozen=True, slots=True)
class Call:
    """One POST to llama-server."""

    path: str
    body: bytes
    request_id: str = ""
    buffered: bool = False
    """No client is reading along, so the reply may travel in few, large pieces."""
    window_s: float = 0.0
    """How long tokens may gather before they are passed on. The first and the last never wait."""
    slots: int = 1
    """Slots that it holds while it runs: `n` choices take n, tokenizing takes none."""
    background: bool = False
    """Batch work, which gives way to interactive calls."""
    tenant: str = ""
    """A digest of the API key. Saved prompt caches are never shared between tenants."""
    prefixes: tuple[str, ...] = ()
    """Chained digests of ever longer beginnings of the prompt, the whole prompt last."""
    affinity: str = ""
    """Calls with the same value prefer the same replica."""
    timeout_s: float | None = None
    """How long it may still wait for a slot."""
    key: str = ""
    """The API key's name."""
    weight: float = 1.0
    streamed: bool = False
    """Its reply is a stream of events."""
    rereads: bool = False
    """While its prompt is read, it may be paused and sent again."""
    continues: bool = False
    """While it writes, it may be ended with `Paused`."""
    restarts: bool = False
    """If it can't be continued, it may be ended with `Discarded`."""
    resumed: bool = False
    """It follows a call that was paused."""
    revision: str = ""
    """If set, an engine with another `Facts.revision` refuses it with `ModelChanged`."""
    suspected: int = 0
    """How often its request has ended with `Suspected`. It then runs apart from costly calls."""

    @property
    def flow(self) -> Flow:
        return Flow(self.key, self.background)

    @property
    def share(self) -> float:
        return self.weight * (BACKGROUND_WEIGHT if self.background else 1)


@dataclass(frozen=True, slots=True)
class Head:
    """The start of the engine's reply. The body follows as bytes."""

    status: int
    queued_s: float = 0.0
    revision: str = ""
