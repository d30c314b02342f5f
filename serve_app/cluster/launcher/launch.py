"""A config brought up until it serves, and taken down when its user is done."""

import contextlib
import ssl
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from serve_app.cluster.launcher import deploy
from serve_app.cluster.ray_compat import gcs
from serve_app.cluster.state import discovery
from serve_app.cluster.state.records import digest
from serve_app.cluster.state.serve_details import Details, failure
from serve_app.cluster.state.views import ClusterState, overbooked
from serve_app.config.file import ServeFile
from serve_app.config.variables import variable
from serve_app.errors import ConfigError, DroverError

_HTTP_DEADLINE_S = 60
_HEARD_S = 4


@dataclass
class Launch:
    url: str
    names: list[str]
    """The applications to take down at the end."""


@contextlib.contextmanager
def launched(
    file: ServeFile,
    report: Callable[[str], None],
    stop_waiting: Callable[[], bool],
    *,
    shared: bool,
) -> Iterator[Launch]:
    """Yields once every model that starts with a replica is warm.

    A `shared` cluster outlasts this launcher.
    """
    added = deploy.add(file)
    try:
        if file.ingresses.keys() - added:
            report("Using the cluster's own ingress, with its address, keys and limits")
        url = wait_until_serving(file, added, report)
        wants_keys = any(ingress.api_keys_file for ingress in file.ingresses.values())
        if (wants_keys or variable("DROVER_API_KEYS")) and _status(f"{url}/v1/models") == 200:
            raise ConfigError(
                f"keys are set here, but the ingress at {url} asks for none. It reads them on its "
                "own node: set DROVER_API_KEYS where Ray is started, or give it `api_keys_file`"
            )
        yield Launch(url, added)
    finally:
        deploy.leave(added, stop_waiting, shared=shared)


def find_endpoint() -> str:
    """The ingress's URL, from any process that is connected to the cluster."""
    return _endpoint(*discovery.read_details_and_state(30))


def _endpoint(details: Details, cluster: ClusterState) -> str:
    if not cluster.ingresses:
        raise DroverError(
            "this cluster runs no Drover ingress; add an application with "
            "`import_path: serve_app:build_ingress`"
        )
    host = cluster.host
    if host in ("0.0.0.0", "::"):
        host = details["controller_info"].get("node_ip") or "127.0.0.1"
    options = details["http_options"]
    scheme = "https" if options.get("ssl_certfile") else "http"
    prefix = details["applications"][next(iter(cluster.ingresses))]["route_prefix"] or ""
    host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{host}:{cluster.port}{prefix.rstrip('/')}"


def wait_until_serving(file: ServeFile, added: list[str], report: Callable[[str], None]) -> str:
    told: dict[str, str] = {}
    while True:
        details, cluster = discovery.read_details_and_state(30)
        waiting = {n: w for n in added if (w := _awaited(file, n, details, cluster)) is not None}
        for name, reason in waiting.items():
            if reason and told.get(name) != reason:
                told[name] = reason
                report(f"{name}: {reason}")
        if not waiting:
            url = _endpoint(details, cluster)
            _wait_for_http(url, any(name in file.models for name in added))
            wait_for_ingresses(lambda known: known >= file.models.keys() & set(added))
            return url
        time.sleep(0.2)


def _awaited(file: ServeFile, name: str, details: Details, cluster: ClusterState) -> str | None:
    """None once the application serves, else what it waits for. Raises if it never will."""
    app, model = details["applications"].get(name), cluster.models.get(name)
    if app is None or app["status"] == "DELETING":
        raise DroverError(f"{file.at(name)}: someone removed it meanwhile")
    if model is None:
        if why := failure(app):
            raise DroverError(f"{file.at(name)}: {why}")
        return None if app["status"] == "RUNNING" or _has_new_ingress(app) else ""
    # During an update, the replicas of the earlier config say nothing about this one.
    current = replace(model, replicas=tuple(r for r in model.replicas if not r.outdated))
    state, reason = current.model.state, current.model.reason
    if state == "failed" or (model.failure and not model.listed):
        raise DroverError(f"{file.at(name, 'args', 'source')}: could not start: {reason}")
    args = next(entry for entry in file.apps if entry["name"] == name).get("args") or {}
    if not model.listed or model.digest != digest(args):
        return ""
    if model.unplaceable or (model.pending and not model.running):
        stuck = any(r.age_s > model.config.queue_timeout_s for r in model.pending)
        why = model.unplaceable or overbooked(cluster) or (reason if stuck else "")
        if why and not gcs.can_add_nodes():
            raise DroverError(f"{file.at(name, 'args')}: {why}")
    return None if current.running or not (model.min_replicas or model.target) else reason


def wait_for_ingresses(suffices: Callable[[set[str]], bool]) -> None:
    """Each ingress replica hears of a change within seconds, and reports the models it knows."""
    deadline = time.monotonic() + _HEARD_S
    while time.monotonic() < deadline:
        reports = discovery.read_state(30).traffic.values()
        if all(suffices(set(report.models)) for report in reports):
            return
        time.sleep(0.1)


def _has_new_ingress(app: Details) -> bool:
    """Serve calls an update done only when the old replica has drained, which can take minutes."""
    return any(
        replica["state"] == "RUNNING" and replica["start_time_s"] >= app["last_deployed_time_s"]
        for replica in app["deployments"].get("Ingress", {}).get("replicas", ())
    )


def _wait_for_http(url: str, ready: bool) -> None:
    # The proxy learns of the ingress, and the ingress of the models, a moment after Serve does.
    deadline = time.monotonic() + _HTTP_DEADLINE_S
    while (status := _status(f"{url}/{'ready' if ready else 'health'}")) != 200:
        if time.monotonic() > deadline:
            raise DroverError(f"Serve is running, but {url} does not answer: {status}")
        time.sleep(0.1)


def _status(url: str) -> int | str:
    """The status of a GET without a key, or why there is none."""
    # Nothing secret is sent, and the certificate need not name the address that is used here.
    unverified = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), unverified)
    try:
        with opener.open(url, timeout=5) as reply:
            return int(reply.status)
    except OSError as error:
        return getattr(error, "code", None) or str(error)
