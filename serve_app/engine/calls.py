"""What passes between the API and an engine, wherever that engine runs."""

from dataclasses import dataclass, field
from typing import Any

from serve_app.config.model import Task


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


@dataclass(frozen=True, slots=True)
class Call:
    """One POST to llama-server."""

    path: str
    body: bytes
    request_id: str = ""
    buffered: bool = False
    """No client is reading along, so the reply may travel in few, large pieces."""
    slots: int = 1
    """Slots that it holds while it runs: `n` choices take n, tokenizing takes none."""
    background: bool = False
    """Batch work, which gets a slot only when no interactive call waits."""
    tenant: str = ""
    """A digest of the API key. Saved prompt caches are never shared between tenants."""
    prefixes: tuple[str, ...] = ()
    """Chained digests of ever longer beginnings of the prompt, the whole prompt last."""
    affinity: str = ""
    """Calls with the same value prefer the same replica."""
    timeout_s: float | None = None
    """How long it may still wait for a slot."""


@dataclass(frozen=True, slots=True)
class Head:
    """The start of the engine's reply. The body follows as bytes."""

    status: int
    queued_s: float = 0.0
