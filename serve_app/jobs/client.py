"""A ready client of the openai SDK for the cluster's endpoint."""

import os
import ssl
from typing import Any, Literal, overload
from urllib.parse import urlsplit

import openai

from serve_app.api.access.keys import is_loopback
from serve_app.config.variables import variable
from serve_app.jobs.endpoint import BACKGROUND, find_key, locate


@overload
def connect(
    url: str | None = ..., *, asynchronous: Literal[False] = ..., **options: Any
) -> openai.OpenAI: ...


@overload
def connect(
    url: str | None = ..., *, asynchronous: Literal[True], **options: Any
) -> openai.AsyncOpenAI: ...


def connect(
    url: str | None = None,
    *,
    asynchronous: bool = False,
    address: str | None = None,
    background: bool = False,
    **options: Any,
) -> openai.OpenAI | openai.AsyncOpenAI:
    """Finds the endpoint and its key. It never starts a Ray cluster.

    Without `url` or a Ray `address`, it tries DROVER_URL, then the cluster that this process
    belongs to, then this machine. `background` requests yield to interactive ones. Other
    options, such as `api_key` and `timeout`, go to the SDK.
    """
    base_url = f"{locate(url, address)}/v1"
    # With no key at all, the SDK would send OPENAI_API_KEY here.
    options["api_key"] = options.get("api_key") or find_key() or "none"
    if background:
        options["default_headers"] = BACKGROUND | dict(options.get("default_headers") or {})
        options.setdefault("max_retries", 10)
    named = url or (not address and variable("DROVER_URL"))
    parts = urlsplit(base_url)
    outside = named and parts.scheme == "https" and not is_loopback(parts.hostname or "")
    if not outside and "http_client" not in options:
        # A proxy is for the way out of a cluster, and over plain HTTP it would be shown the key.
        http = openai.DefaultAsyncHttpxClient if asynchronous else openai.DefaultHttpxClient
        options["http_client"] = http(trust_env=False, verify=_trusted())
    return (openai.AsyncOpenAI if asynchronous else openai.OpenAI)(base_url=base_url, **options)


def _trusted() -> ssl.SSLContext | bool:
    """Without `trust_env`, httpx would also ignore the variables that name certificates."""
    named = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
    return ssl.create_default_context() if named else True
