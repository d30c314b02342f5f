"""Finds a running server: by its launcher's record, through Ray, or over HTTP."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

import psutil
import typer
from pydantic import ValidationError

from serve_app.api.status.document import ModelStatus, Status
from serve_app.cli import endpoint_calls
from serve_app.cli.endpoint_calls import REMEDY
from serve_app.cli.output import say
from serve_app.cli.server_record import ServerRecord, records
from serve_app.config.variables import variable
from serve_app.errors import ConfigError, DroverError
from serve_app.jobs.endpoint import EndpointConfig, find_key, locate, ray_address

Url = Annotated[
    str | None, typer.Option(help="Ask this endpoint and not Ray. Default: DROVER_URL.")
]
Address = Annotated[
    str | None, typer.Option(help="The Ray cluster. Default: RAY_ADDRESS, or this machine's.")
]
Reader = Callable[[], Status]
NOT_RUNNING = "no Drover server is running on this machine"
_TIMEOUT_S = 10


class NotRunning(DroverError):
    pass


def launcher(address: str | None, *, strict: bool = True) -> ServerRecord | None:
    """The `drover serve` that a command means. `strict` refuses to choose between several."""
    address = ray_address(address)
    found = [each for each in records() if address in (None, "auto", each.address)]
    found = [each for each in found if each.private] or found
    if strict and len({each.address for each in found}) > 1:
        ways = ", ".join(f"{each.address or 'starting'} ({each.url})" for each in found)
        raise ConfigError(f"several servers run here; choose one with --address: {ways}")
    return found[-1] if found else None


def settled(address: str | None) -> ServerRecord | None:
    """Waits while the launcher starts or stops."""
    told = ""
    while (record := launcher(address)) and record.state != "running":
        if told != record.state:
            say(f"Waiting for the server, which is {(told := record.state)}")
        time.sleep(0.1)
    return record


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """To the Ray cluster of a running server. Raises NotRunning if this machine has none."""
    record = settled(address)
    if not (address := record.address if record else ray_address(address)) and not _has_ray():
        raise NotRunning(NOT_RUNNING)
    from serve_app.cluster.launcher import deploy
    from serve_app.cluster.state import discovery

    with _on_ray(address or "auto"):
        try:
            cluster = discovery.read_state(30)
            if not (cluster.models or cluster.ingresses):
                raise NotRunning("Ray is running, but Drover is not")
            yield
        except deploy.CLUSTER_GONE as error:
            raise _no_answer(error) from None


def find_endpoint(url: str | None, address: str | None) -> EndpointConfig:
    """With a key that works there. Raises NotRunning."""
    if remote := _remote(url, address):
        return remote
    if record := settled(address):
        return record.endpoint
    with connected(address):
        from serve_app.cluster.launcher import launch
        from serve_app.cluster.state import gcs_store

        return EndpointConfig(launch.find_endpoint(), gcs_store.local_secret())


@contextlib.contextmanager
def reader(url: str | None, address: str | None) -> Iterator[Reader]:
    if remote := _remote(url, address):
        yield partial(over_http, remote)
        return
    with contextlib.ExitStack() as stack:
        on_ray = False

        def read() -> Status:
            nonlocal on_ray
            try:
                record = launcher(address, strict=False)
                if record and not record.address:
                    raise DroverError("Ray has not started")
                if not on_ray:
                    found = record.address if record else ray_address(address)
                    stack.enter_context(_on_ray(found or "auto"))
                    on_ray = True
                status = _through_ray()
            except DroverError:
                if not (record := launcher(address, strict=False)) or record.state == "running":
                    raise
                models = (ModelStatus(name=name, state=record.state) for name in record.models)
                status = Status(models=tuple(models))
            if not record or record.state == "running":
                return status
            return status.model_copy(update={"state": record.state, "reason": record.doing})

        yield read


def over_http(endpoint: EndpointConfig) -> Status:
    try:
        return Status.model_validate(endpoint_calls.get(endpoint, "/status"))
    except ValidationError:
        raise DroverError(f"{endpoint.url} gave no status document; check the URL") from None


def _remote(url: str | None, address: str | None) -> EndpointConfig | None:
    if url and address:
        raise ConfigError("give --url or --address, not both")
    if url or (not address and variable("DROVER_URL")):
        return EndpointConfig(locate(url), find_key())
    return None


def _has_ray() -> bool:
    """Importing Ray to ask it takes seconds."""
    found = (each.info for each in psutil.process_iter(["name", "status"]))
    return any(each["name"] == "raylet" and each["status"] != "zombie" for each in found)


@contextlib.contextmanager
def _on_ray(address: str) -> Iterator[None]:
    from serve_app.cluster.launcher import deploy

    try:
        deploy.connect(address)
    except DroverError as error:
        raise DroverError(f"{error}. {REMEDY}") from None
    try:
        yield
    finally:
        deploy.disconnect()


def _through_ray() -> Status:
    from serve_app.cluster.launcher import deploy
    from serve_app.cluster.state import discovery
    from serve_app.cluster.state.status import status_of

    try:
        cluster = discovery.read_state(_TIMEOUT_S)
    except deploy.CLUSTER_GONE as error:
        raise _no_answer(error) from None
    if not (cluster.models or cluster.ingresses):
        raise DroverError(f"Ray is running, but Drover is not. {REMEDY}")
    return status_of(cluster)


def _no_answer(error: Exception) -> DroverError:
    from serve_app.cluster.state.serve_details import cause

    return DroverError(f"Ray Serve does not answer: {cause(str(error))}")
