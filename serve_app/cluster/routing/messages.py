"""What an ingress and a replica send each other through a Serve handle. It is all plain data."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from serve_app.cluster.replies import plain
from serve_app.cluster.replies.plain import Plain
from serve_app.cluster.replies.wire import ReturnAddress
from serve_app.cluster.state.releases import PROTOCOL, mismatch
from serve_app.engine.calls import Call, Facts
from serve_app.errors import DroverError, Unavailable


@dataclass(frozen=True, slots=True)
class ReplicaRequest:
    """A call, with what the router and the replica need to know beside it."""

    call: Call
    deadline: float
    """For getting a slot, by `time.monotonic`. The wait in Serve's router counts against it."""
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

    def __reduce__(self) -> tuple[Any, ...]:
        """Serve pickles this once it has chosen a replica, which then gets only a dict."""
        # It holds the time that is left, so the clocks of two nodes need not agree.
        call = replace(self.call, timeout_s=max(0.1, self.deadline - time.monotonic()))
        where = plain.to_plain(self.reply_to)
        return dict, (_message(call=plain.to_plain(call), reply_to=where, number=self.number),)


def read_request(message: Plain) -> tuple[Call, ReturnAddress, int]:
    _check(message, "an ingress")
    reply_to = plain.from_plain(ReturnAddress, message["reply_to"])
    return plain.from_plain(Call, message["call"]), reply_to, message["number"]


def of_error(error: DroverError) -> Plain:
    return _message(error=plain.error_to_plain(error))


def read_error(message: Plain) -> DroverError:
    return plain.error_from_plain(message["error"])


def of_facts(facts: Facts) -> Plain:
    return _message(facts=plain.to_plain(facts))


def read_facts(message: Plain) -> Facts:
    _check(message, "a replica")
    return plain.from_plain(Facts, message["facts"])


def _message(**parts: object) -> Plain:
    return {"protocol": PROTOCOL, **parts}


def _check(message: object, sender: str) -> None:
    protocol = message["protocol"] if isinstance(message, dict) else 0
    if protocol != PROTOCOL:
        raise Unavailable(mismatch(sender, protocol))
