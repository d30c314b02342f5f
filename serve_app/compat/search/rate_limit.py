"""When the next search may be sent, within the service's free tier."""

from collections import deque

from serve_app.errors import TooManyRequests

GAP_S = 1.05
"""Just under one a second, which also keeps to 60 a minute."""
PER_DAY = 1000
LONGEST_WAIT_S = 10.0
_DAY_S = 86400


class Pace:
    """Spaces out searches. Each ingress replica keeps to an equal share of the limits."""

    def __init__(self) -> None:
        self._sent: deque[float] = deque()
        self._next = 0.0

    def book(self, now: float, peers: int) -> float:
        """Take the next turn, and return how long it is until then."""
        while self._sent and self._sent[0] <= now - _DAY_S:
            self._sent.popleft()
        if len(self._sent) >= max(1, PER_DAY // peers):
            raise limited(f"allows {PER_DAY} searches a day", self._sent[0] + _DAY_S - now)
        wait = max(0.0, self._next - now)
        if wait > LONGEST_WAIT_S:
            raise limited("takes no more searches for now", wait)
        self._sent.append(now + wait)
        self._next = now + wait + GAP_S * peers
        return wait

    def hold(self, until: float) -> None:
        self._next = max(self._next, until)


def limited(what: str, retry_after_s: float) -> TooManyRequests:
    return TooManyRequests(
        f"The search service {what}. Try again in {max(1, round(retry_after_s))} s.",
        code="search_rate_limited",
        retry_after_s=retry_after_s,
    )
