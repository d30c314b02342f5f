"""What the API needs from whatever runs the models."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from serve_app.config.model import ModelConfig, Task
from serve_app.engine.calls import Call, Facts, Head

State = Literal["ready", "asleep", "idle", "starting", "waiting", "failed"]
"""`idle` has no replica until a request comes. `waiting` wants one, but no node can take it."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    config: ModelConfig
    state: State
    reason: str = ""
    replicas: int = 0
    facts: Facts | None = None
    """Known once any replica of this config has started."""
    created: int = 0

    @property
    def task(self) -> Task | None:
        return self.facts.task if self.facts else self.config.task

    @property
    def context(self) -> int | None:
        return self.facts.context if self.facts else self.config.fixed_context

    @property
    def slots(self) -> int:
        """Of one replica."""
        return self.facts.slots if self.facts else self.config.slots


@dataclass(frozen=True, slots=True)
class Reply:
    head: Head
    replica: str
    body: AsyncIterator[bytes]
    """Cut at arbitrary places. Raises EngineLost if the engine goes away before the end."""


@dataclass(frozen=True, slots=True)
class PullProgress:
    text: str
    done: int = 0
    total: int = 0
    """Zero unless `text` names a file or a conversion."""


class ModelEditor(Protocol):
    """Changes the config. Each call ends once `Backend.models` shows its change."""

    def add(self, source: str, alias: str) -> AsyncGenerator[PullProgress, None]:
        """Fetches the model first. Closing the generator stops that."""

    async def remove(self, name: str) -> None: ...


class Backend(Protocol):
    def models(self) -> Sequence[ModelInfo]:
        """The last known models. Never blocks and wakes nothing."""

    def peers(self) -> int:
        """How many ingress replicas share the limits, this one included. At least 1."""

    def calls_elsewhere(self, model: str) -> int:
        """The calls that the other ingress replicas had open to it a moment ago."""

    async def facts(self, model: str, timeout_s: float) -> Facts:
        """Known facts at once; otherwise start the model for them. Raises as `call` does."""

    def call(
        self, model: str, call: Call, avoid: frozenset[str], taken: Callable[[str], None]
    ) -> AbstractAsyncContextManager[Reply]:
        """Wait for a slot and the engine's status line, preferring replicas not in `avoid`.

        `taken` is told the replica that has the call, which may be long before that replies.

        Raises EngineLost, or Unavailable when `call.timeout_s` passes without a slot or the
        model cannot start. Leaving the context, or being cancelled, stops the generation.
        """
