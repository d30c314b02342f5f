"""What the stores take and give. Importing this loads no database library."""

import secrets
import time
from datetime import date
from typing import Any, NamedTuple

Json = dict[str, Any]


class UsageGroup(NamedTuple):
    day: date
    key: str
    model: str


class Usage(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Part of `prompt_tokens`."""
    generated_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generated_tokens

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class Lease(NamedTuple):
    """One ingress replica's right to work on a batch or a background response."""

    id: str
    owner: str
    token: str


class StoredResponse(NamedTuple):
    response: Json
    finished: bool
    streamed: bool
    """Whether its stream's events are kept."""


class BatchResult(NamedTuple):
    line: int
    key: bytes
    """The digest that ties it to its request."""
    failed: bool
    text: bytes


class Page(NamedTuple):
    after: str
    limit: int
    newest_first: bool


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list's cursor still works once its own entry has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(10)}"
