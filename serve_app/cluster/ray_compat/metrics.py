"""What Ray's metrics lack."""

from ray.util.metrics import Counter


def export_zero(counter: Counter, tags: dict[str, str]) -> None:
    """Prometheus sees no increase in a series that begins at 1, and `inc` refuses zero."""
    counter._record(0, tags)
