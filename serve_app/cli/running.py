"""Finds a running server, over HTTP or through Ray, and reads its status."""

import contextlib
import http.client
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated
from urllib.parse import quote, urlsplit

import typer

from serve_app.api.status.document import Status
from serve_app.config.variables import variable
from serve_app.errors import ConfigError, DroverError
from serve_app.jobs.endpoint import find_key, locate, ray_address

Url = Annotated[
    str | None, typer.Option(help="Ask this endpoint and not Ray. Default: DROVER_URL.")
]
Address = Annotated[
    str | None, typer.Option(help="The Ray cluster. Default: RAY_ADDRESS, or this machine's.")
]
Reader = Callable[[], Status]
_TIMEOUT_S = 10
_REMEDY = "Start it with `drover serve`, or say where it runs with --address or --url"


@contextlib.contextmanager
def reader(url: str | None, address: str | None) -> Iterator[Reader]:
    if url and address:
        raise ConfigError("give --url or --address, not both")
    if url or (not address and variable("DROVER_URL")):
        yield partial(_over_http, locate(url), find_key())
        return
    from serve_app.cluster.launcher import deploy

    try:
        deploy.connect(ray_address(address) or "auto")
    except DroverError as error:
        raise DroverError(f"{error}. {_REMEDY}") from None
    try:
        yield _through_ray
    finally:
        deploy.disconnect()


def _through_ray() -> Status:
    from serve_app.cluster.launcher import deploy
    from serve_app.cluster.state import discovery
    from serve_app.cluster.state.serve_details import cause
    from serve_app.cluster.state.status import status_of

    try:
        cluster = discovery.read_state(_TIMEOUT_S)
    except deploy.CLUSTER_GONE as error:
        raise DroverError(f"Ray Serve does not answer: {cause(str(error))}") from None
    if not (cluster.models or cluster.ingresses):
        raise DroverError(f"Ray is running, but Drover is not. {_REMEDY}")
    return status_of(cluster)


def _over_http(url: str, key: str | None) -> Status:
    code, body = _get(f"{url}/status", key)
    if code == 401:
        problem = "refused the API key" if key else "needs an API key"
        raise DroverError(f"{url} {problem}; set DROVER_API_KEY to one of its keys")
    try:
        if code == 200:
            return Status.model_validate_json(body)
        said = json.dumps(json.loads(body)["error"]["message"])[:300]
    except (ValueError, LookupError, TypeError):
        said = "no status document"
    raise DroverError(
        f"{url}/status answered {code} with {said}; check the URL and its route prefix, or ask "
        "Ray with --address"
    )


def _get(url: str, key: str | None) -> tuple[int, bytes]:
    """A GET that follows no redirect, since one would send the key elsewhere."""
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    headers = {"authorization": f"Bearer {key}".encode()} if key else {}
    try:
        with contextlib.closing(kind(parts.netloc, timeout=_TIMEOUT_S)) as connection:
            connection.request("GET", quote(parts.path, safe="/%"), headers=headers)
            response = connection.getresponse()
            return response.status, response.read()
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        raise DroverError(f"nothing answers at {url} ({error}). {_REMEDY}") from None
