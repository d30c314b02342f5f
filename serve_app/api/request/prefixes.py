"""Digests of a prompt's beginnings, by which routers and stores find its cache."""

import hashlib
from dataclasses import dataclass
from typing import Any

import orjson

from serve_app.api.body import Json

BLOCK = 512
"""Characters, or a quarter as many tokens."""
MAX_BLOCKS = 1024
_SHAPING = ("tools", "chat_template_kwargs", "reasoning_effort")


@dataclass(frozen=True, slots=True)
class Prefixes:
    digests: tuple[str, ...] = ()
    affinity: str = ""
    named: bool = False
    """Whether the client chose the affinity. Its first choice holds."""

    def keyed(self, cache_key: str | None) -> "Prefixes":
        if not cache_key or self.named:
            return self
        return Prefixes(self.digests, hashlib.sha256(cache_key.encode()).hexdigest()[:32], True)


def of_chat(body: Json) -> Prefixes:
    # SHA-256 has CPU instructions of its own, which matters for a 20 MB image.
    chain = hashlib.sha256(orjson.dumps([body.get(name) for name in _SHAPING]))
    digests = []
    affinity = ""
    for message in body["messages"]:
        chain.update(orjson.dumps(message))
        digests.append(chain.hexdigest()[:32])
        if not affinity and message["role"] == "user":
            affinity = digests[-1]
    return Prefixes(tuple(digests), affinity or digests[0])


def of_text(prompt: str | list[Any]) -> Prefixes:
    size = BLOCK if isinstance(prompt, str) else BLOCK // 4
    starts = range(0, min(max(1, len(prompt)), size * MAX_BLOCKS), size)
    chain = hashlib.sha256(b"text")
    digests = []
    for start in starts:
        chain.update(orjson.dumps(prompt[start : None if start == starts[-1] else start + size]))
        digests.append(chain.hexdigest()[:32])
    return Prefixes(tuple(digests), digests[0])
