"""A batch's requests and replies, and the classification of failures."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import orjson

Target = tuple[str, str]
"""A route and a model."""

_HELLO = [{"role": "user", "content": "Hi"}]
_PROBES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": {"messages": _HELLO, "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Hi"]},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": _HELLO, "max_tokens": 1},
}
_LONGEST_WAIT_S = 600


@dataclass(frozen=True, slots=True)
class BatchRequest:
    method: str
    route: str
    model: str
    """Empty to leave the choice to the ingress."""
    body: bytes

    @property
    def target(self) -> Target:
        return self.route, self.model

    def probe(self) -> "BatchRequest":
        """The smallest request to the same model. If that fails too, this one is not to blame."""
        body = _PROBES.get(self.route, {}) | ({"model": self.model} if self.model else {})
        return BatchRequest(self.method, self.route, self.model, orjson.dumps(body))


class Outcome(enum.Enum):
    DONE = enum.auto()
    INVALID = enum.auto()
    """The request's content is wrong, so a retry cannot help."""
    BUSY = enum.auto()
    REFUSED = enum.auto()
    """Its model or route is unknown or not allowed, whatever else the request says."""
    UNAUTHORIZED = enum.auto()
    UNREACHABLE = enum.auto()
    BROKEN = enum.auto()
    """Either the request or the service is at fault."""


@dataclass(frozen=True, slots=True)
class BatchReply:
    outcome: Outcome
    status: int = 0
    """Zero when no HTTP reply came."""
    body: dict[str, Any] = field(default_factory=dict)
    code: str = ""
    message: str = ""
    request_id: str = ""
    retry_after_s: float = 1
    harmful: bool = False
    """The ingress says that this request may be what crashes engines."""

    @property
    def tokens(self) -> tuple[int, int]:
        """The counts of prompt tokens and of generated tokens."""
        usage = self.body.get("usage")
        if not isinstance(usage, dict):
            return 0, 0
        read = usage.get("prompt_tokens", usage.get("input_tokens"))
        made = usage.get("completion_tokens", usage.get("output_tokens"))
        return read if isinstance(read, int) else 0, made if isinstance(made, int) else 0


def read_reply(status: int, headers: Mapping[str, str], data: bytes) -> BatchReply:
    try:
        body = orjson.loads(data)
        # orjson reads deeper values than it writes, and a result line adds two levels.
        orjson.dumps([[body]])
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        body = None
    request_id = _printable(headers.get("x-request-id", ""))
    if status == 200 and isinstance(body, dict) and not body.get("error"):
        return BatchReply(Outcome.DONE, status, body, request_id=request_id)
    if not isinstance(body, dict):
        body = {"error": {"message": data[:300].decode(errors="replace")}}
    error = body.get("error")
    if not isinstance(error, dict):
        error = {"message": error or str(body)[:300]}
    return BatchReply(
        _outcome(status, error),
        status,
        body,
        str(error.get("code") or error.get("type") or f"http_{status}"),
        _printable(str(error.get("message") or f"HTTP {status}")),
        request_id,
        _seconds(headers.get("retry-after", "")),
        harmful=headers.get("x-should-retry") == "false",
    )


def _outcome(status: int, error: Mapping[str, Any]) -> Outcome:
    if status == 429:
        return Outcome.BUSY
    if status in (401, 407):
        return Outcome.UNAUTHORIZED
    if 300 <= status < 400 or status in (403, 404, 405):
        return Outcome.REFUSED
    if 400 <= status < 500 and status != 408:
        return Outcome.REFUSED if error.get("param") == "model" else Outcome.INVALID
    return Outcome.BROKEN


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        return 1
    return 1 if math.isnan(seconds) else min(max(seconds, 0.01), _LONGEST_WAIT_S)


def _printable(text: str) -> str:
    # A reply's text goes to terminals and logs, and may quote control codes from the input.
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


class Client(Protocol):
    """The way to an endpoint. Its calls return failures, and raise only to stop the run."""

    url: str
    """For messages."""

    async def call(self, request: BatchRequest) -> BatchReply: ...

    async def models(self) -> dict[str, dict[str, Any]] | None:
        """The entries of /v1/models by each name and alias. None if the list can't be had."""


def by_name(listing: Mapping[str, Any]) -> dict[str, dict[str, Any]] | None:
    """What `Client.models` makes of the reply of /v1/models."""
    if not isinstance(listed := listing.get("data"), list):
        return None
    return {
        str(name): entry
        for entry in listed
        if isinstance(entry, dict)
        for name in (entry.get("id"), *_aliases(entry))
    }


def _aliases(entry: Mapping[str, Any]) -> list[Any]:
    return aliases if isinstance(aliases := entry.get("aliases"), list) else []
