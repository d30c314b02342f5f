"""Each key's request rate and concurrency. Every ingress replica enforces an equal share."""

import math
from collections import Counter

from serve_app.api.access.keys import Key
from serve_app.errors import TooManyRequests


class Quotas:
    def __init__(self) -> None:
        # By name, so that a key and its replacement share limits during a rotation.
        self._open: Counter[str] = Counter()
        self._buckets: dict[str, tuple[float, float]] = {}

    def take(self, key: Key, peers: int, now: float) -> None:
        if key.max_concurrent and self._open[key.name] >= math.ceil(key.max_concurrent / peers):
            raise TooManyRequests(
                f"This API key may have {key.max_concurrent} requests open at once. "
                "Wait for one to end.",
                code="concurrency_limit_exceeded",
                retry_after_s=1,
            )
        if key.requests_per_minute:
            self._spend(key, key.requests_per_minute / peers, now)
        self._open[key.name] += 1

    def give_back(self, key: Key) -> None:
        self._open[key.name] -= 1

    def _spend(self, key: Key, per_minute: float, now: float) -> None:
        size = max(1.0, per_minute)
        level, then = self._buckets.get(key.name, (size, now))
        level = min(size, level + (now - then) * per_minute / 60)
        if level < 1:
            raise TooManyRequests(
                f"This API key may send {key.requests_per_minute:g} requests a minute.",
                retry_after_s=(1 - level) * 60 / per_minute,
            )
        self._buckets[key.name] = level - 1, now
