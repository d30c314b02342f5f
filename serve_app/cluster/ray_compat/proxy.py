"""Which proxy Serve uses, and what its own HTTP proxy runs before it listens."""

from uvicorn.config import HTTP_PROTOCOLS


def use_h11() -> None:
    """uvicorn's usual parser drops the body of a request that offers HTTP/2, as Java's do."""
    HTTP_PROTOCOLS["auto"] = HTTP_PROTOCOLS["h11"]


def is_haproxy() -> bool:
    """Whether this node's Serve uses HAProxy."""
    from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY

    return bool(RAY_SERVE_ENABLE_HA_PROXY)
