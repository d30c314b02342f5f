"""What Ray's metrics lack."""

from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.util.metrics import Counter


def export_zero(counter: Counter, tags: dict[str, str]) -> None:
    """Prometheus sees no increase in a series that begins at 1, and `inc` refuses zero."""
    counter._record(0, tags)


def exporter_headers() -> dict[str, str]:
    """A node's exporter asks for Ray's token, where the cluster has one."""
    return dict(get_auth_headers_if_auth_enabled({}))
