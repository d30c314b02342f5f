"""Each key's request rate, concurrency and tokens for the day."""

import math
import time
from collections import Counter

from serve_app.api.access.keys import Key
from serve_app.errors import TOKENS_USED_UP, TooManyRequests

_DAY_S = 86400


class Quotas:
    """Every ingress replica enforces an equal share of the rate and of the concurrency."""

    def __init__(self) -> None:
        # By name, so that a key and its replacement share limits during a rotation.
        self._open: Counter[str] = Counter()
        self._buckets: dict[str, tuple[float, float]] = {}

    def take(self, key: Key, peers: int, now: float, tokens_today: int = 0) -> None:
        if key.tokens_per_day and tokens_today >= key.tokens_per_day:
            raise TooManyRequests(
                f"This API key has used its {key.tokens_per_day:,} tokens for today. It gets more "
                "at midnight UTC.",
                code=TOKENS_USED_UP,
                retry_after_s=_until_midnight_s(),
            )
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

    def headers(self, key: Key, peers: int, now: float, tokens_today: int) -> dict[str, str]:
        """OpenAI's headers for the limits that this key has."""
        headers = {}
        if rate := key.requests_per_minute:
            level, size = self._level(key, rate / peers, now)
            headers["x-ratelimit-limit-requests"] = str(math.ceil(rate))
            headers["x-ratelimit-remaining-requests"] = str(int(min(rate, level * peers)))
            headers["x-ratelimit-reset-requests"] = _duration((size - level) * 60 * peers / rate)
        if most := key.tokens_per_day:
            headers["x-ratelimit-limit-tokens"] = str(most)
            headers["x-ratelimit-remaining-tokens"] = str(max(0, most - tokens_today))
            headers["x-ratelimit-reset-tokens"] = _duration(_until_midnight_s())
        return headers

    def _level(self, key: Key, per_minute: float, now: float) -> tuple[float, float]:
        """The requests that the key may send now, and the most that it can save up."""
        size = max(1.0, per_minute)
        level, then = self._buckets.get(key.name, (size, now))
        return min(size, level + (now - then) * per_minute / 60), size

    def _spend(self, key: Key, per_minute: float, now: float) -> None:
        level, _ = self._level(key, per_minute, now)
        if level < 1:
            raise TooManyRequests(
                f"This API key may send {key.requests_per_minute:g} requests a minute.",
                retry_after_s=(1 - level) * 60 / per_minute,
            )
        self._buckets[key.name] = level - 1, now


def _until_midnight_s() -> float:
    return _DAY_S - time.time() % _DAY_S


def _duration(seconds: float) -> str:
    """As Go writes one, such as `6m0s`."""
    hours, rest = divmod(math.ceil(seconds), 3600)
    return (
        f"{hours}h" * bool(hours) + f"{rest // 60}m" * bool(hours or rest >= 60) + f"{rest % 60}s"
    )
