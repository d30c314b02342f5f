"""What an ingress and a replica send each other through a Serve handle."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from serve_app.engine.calls import Call, Head
from serve_app.errors import DroverError

MAX_MESSAGE = 2**20


class Deadline:
    """It is pickled as the time that is left, so the clocks of two nodes need not agree."""

    def __init__(self, left_s: float) -> None:
        self._at = time.monotonic() + left_s

    def left_s(self) -> float:
        return self._at - time.monotonic()

    def __reduce__(self) -> tuple[Any, ...]:
        return Deadline, (self.left_s(),)


@dataclass(frozen=True, slots=True)
class ReplicaRequest:
    """A call, with what the router and the replica need to know beside it."""

    call: Call
    deadline: Deadline
    """For getting a slot. The wait in Serve's router counts against it."""
    slots: int
    """How many each replica has."""
    avoid: frozenset[str]
    several_ingresses: bool
    unready: Mapping[str, str]
    """The replicas that are asleep or restarting, and which of the two."""
    window_s: float
    """How long the replica may gather output before it sends a message."""


@dataclass(frozen=True, slots=True)
class ReplyMessage:
    body: bytes
    head: Head | None = None
    error: DroverError | None = None
    last: bool = False
    replica: str = ""
