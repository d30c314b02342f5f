"""What an ingress sends a replica through a Serve handle."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from serve_app.cluster.replies.wire import ReturnAddress
from serve_app.engine.calls import Call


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
    unread_tokens: Mapping[str, int]
    """The prompt tokens that each replica has yet to read, where there are any."""
    reply_to: ReturnAddress
    number: int
    """What the ingress knows the reply by."""
