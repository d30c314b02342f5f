"""Finds the URL and the API key of a running deployment."""

import os
import sys
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from serve_app.config.variables import listed, variable
from serve_app.errors import ConfigError

DEFAULT_URL = "http://127.0.0.1:8000"
BACKGROUND = {"x-drover-priority": "batch"}


@dataclass(frozen=True)
class EndpointConfig:
    url: str
    """Without /v1."""
    key: str | None = field(default=None, repr=False)


def locate(url: str | None = None, address: str | None = None) -> str:
    """The base URL, from the arguments, DROVER_URL, the Ray cluster or else DEFAULT_URL."""
    if url and address:
        raise ConfigError("give the endpoint's URL or a Ray address, not both")
    if not address and (url := url or variable("DROVER_URL")):
        return _base_url(url)
    address = "auto" if _in_ray() else ray_address(address)
    return _ask_cluster(address) if address else DEFAULT_URL


def ray_address(given: str | None) -> str | None:
    address = given or os.environ.get("RAY_ADDRESS") or None
    # People set RAY_ADDRESS to the dashboard's URL for `ray job submit`.
    if address and address.startswith(("http://", "https://")):
        raise ConfigError(
            f"the Ray address {address} is a dashboard's, which only takes jobs; use "
            "`ray job submit`, the head's HOST:6379, or the endpoint's own URL"
        )
    return address


def find_key() -> str | None:
    own = variable("DROVER_API_KEY")
    key = own or next(iter(listed("DROVER_API_KEYS")), None)
    if key and not key.isprintable():
        name = "DROVER_API_KEY" if own else "DROVER_API_KEYS"
        raise ConfigError(f"{name} holds a line break or another control character")
    return key


def _base_url(url: str) -> str:
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    # The URL is not quoted, since what is wrong with it may be that it holds a secret.
    if not usable or "@" in parts.netloc or parts.query:
        raise ConfigError(
            f"the endpoint's URL must look like {DEFAULT_URL}; a key goes in DROVER_API_KEY"
        )
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _in_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _ask_cluster(address: str) -> str:
    from serve_app.cluster.launcher import deploy
    from serve_app.cluster.launcher.launch import find_endpoint

    if _in_ray():
        return find_endpoint()
    deploy.connect(address)
    try:
        return find_endpoint()
    finally:
        # The caller may yet call ray.init with settings of its own.
        deploy.disconnect()
