"""What Serve's own HTTP proxy runs before it listens. HAProxy needs none of it."""

from uvicorn.config import HTTP_PROTOCOLS


def use_h11() -> None:
    """uvicorn's usual parser drops the body of a request that offers HTTP/2, as Java's do."""
    HTTP_PROTOCOLS["auto"] = HTTP_PROTOCOLS["h11"]
