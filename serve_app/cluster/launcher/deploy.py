"""Adds a config's applications to a cluster, and takes only those away again."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.serve.schema import ServeDeploySchema

from serve_app.cluster.ray_compat import controller, gcs, kv
from serve_app.cluster.state import discovery
from serve_app.cluster.state.serve_details import Details, cause
from serve_app.cluster.state.views import ClusterState
from serve_app.config.file import ServeFile
from serve_app.errors import ConfigError, DroverError

logger = logging.getLogger("drover.launcher")
Config = Mapping[str, Any]
_OWNER, _HANDED_ON = "launcher/", "handed on"
"""A key for each application of a launcher's holds its job, or says that it has left an ingress."""
CLUSTER_GONE = (ray.exceptions.RayError, ConnectionError)


def connect(address: str, *, logs: bool = False) -> None:
    if ray.is_initialized():
        return
    _check_listening(address)
    gcs.stay_on_loopback(address)
    try:
        ray.init(address, namespace="serve", logging_level=logging.ERROR, log_to_driver=logs)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        if "Could not find any running Ray" in str(error):
            raise DroverError("no Ray cluster is running on this machine") from None
        raise DroverError(f"cannot reach a Ray cluster at '{address}': {error}") from None
    logging.getLogger("ray.serve").setLevel(logging.ERROR)


def _check_listening(address: str) -> None:
    """Ray would go on trying a dead address for minutes."""
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal()):
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), 10).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise DroverError(f"no Ray cluster answers at {address} ({error})") from None


def disconnect() -> None:
    controller.forget()
    ray.shutdown()


def add(file: ServeFile) -> list[str]:
    """Returns the applications added. An ingress that the cluster already has is used instead."""
    schema = ServeDeploySchema.model_validate(file.data)
    proxies = _start_serve(schema)
    names: list[str] = []

    def merged(details: Details, cluster: ClusterState) -> Config:
        live = declared(details)
        adopted = [app["name"] for app in file.apps if _left_behind(app, live)]
        skipped = {*adopted, *(file.ingresses if cluster.ingresses else ())}
        ours = [app for app in file.apps if app["name"] not in skipped]
        refuse_clashes(file, ours, details["applications"], cluster)
        names[:] = adopted + [app["name"] for app in ours]
        for name in names:
            kv.put(_OWNER + name, ray.get_runtime_context().get_job_id())
        return ({} if live else file.data) | {"applications": live + ours}

    edit(merged)
    try:
        proxies.result()
    except BaseException:
        leave(names, lambda: True, shared=True)
        raise
    return names


def _start_serve(schema: ServeDeploySchema) -> Future[None]:
    """Returns once the controller runs, so that models can load while the proxies start."""
    proxies: Future[None] = Future()
    if discovery.serve_details(30):
        proxies.set_result(None)
        return proxies

    def start() -> None:
        try:
            controller.start(schema)
        except Exception as error:
            proxies.set_exception(error)
        else:
            proxies.set_result(None)

    threading.Thread(target=start, daemon=True).start()
    while not (proxies.done() or discovery.serve_details(60)):
        time.sleep(0.02)
    if proxies.done():
        proxies.result()
    if kv.get(kv.PRIVATE):
        controller.pace()
    return proxies


def _left_behind(app: Mapping[str, Any], live: list[dict[str, Any]]) -> bool:
    """Whether a launcher that was killed deployed this very application."""
    keys = ("name", "import_path", "args")
    if not any(all((app.get(k) or None) == (other.get(k) or None) for k in keys) for other in live):
        return False
    return gcs.job_is_dead(kv.get(_OWNER + app["name"]))


def refuse_clashes(
    file: ServeFile, ours: list[dict[str, Any]], live: Mapping[str, Any], cluster: ClusterState
) -> None:
    """`live` holds the details of the applications that stay."""
    staying = [model for model in cluster.models.values() if model.name in live]
    taken = {alias: model.name for model in staying for alias in model.config.aliases}
    taken |= {name: name for name in live}
    routes = {app.get("route_prefix"): name for name, app in live.items()}
    for app in ours:
        model = file.models.get(app["name"])
        for name in (app["name"], *(model.aliases if model else ())):
            if name in taken:
                raise ConfigError(
                    f"{file.at(app['name'], 'name')}: the name '{name}' is in use on this "
                    f"cluster, by the application {taken[name]}; choose another"
                )
        if (route := app.get("route_prefix", "/")) and route in routes:
            raise ConfigError(
                f"{file.at(app['name'], 'route_prefix')}: route_prefix: {route} is in use on "
                f"this cluster, by the application {routes[route]}; choose another"
            )


def remove(names: Collection[str], stop_waiting: Callable[[], bool]) -> None:
    """Waits for running requests, unless `stop_waiting` says otherwise. It forgets no model."""
    # The ingress goes first: requests that it has accepted still need the models.
    first = set(names) & discovery.read_state(30).ingresses.keys()
    for group in (first, set(names) - first):
        _remove(partial(_named, group), stop_waiting)


def leave(names: Collection[str], stop_waiting: Callable[[], bool], *, shared: bool) -> None:
    """Removes a launcher's applications. On a `shared` cluster, an ingress goes with the last."""
    try:
        if not shared:
            remove(names, stop_waiting)
            return
        ingresses = set(names) & discovery.read_state(30).ingresses.keys()
        for name in ingresses:
            kv.put(_OWNER + name, _HANDED_ON)
        for name in set(names) - ingresses:
            kv.remove(_OWNER + name)
        _remove(_unused_ingresses, stop_waiting)
        _remove(partial(_named, set(names) - ingresses), stop_waiting)
    except CLUSTER_GONE as error:
        logger.warning("%s may still be deployed: %s", ", ".join(names), cause(str(error)))


def _named(names: set[str], cluster: ClusterState) -> set[str]:
    return names


def _unused_ingresses(cluster: ClusterState) -> set[str]:
    jobs = {kv.get(_OWNER + name) for name in cluster.models} - {None}
    if not all(map(gcs.job_is_dead, jobs)):
        return set()
    return {name for name in cluster.ingresses if kv.get(_OWNER + name) == _HANDED_ON}


def _remove(choose: Callable[[ClusterState], set[str]], stop_waiting: Callable[[], bool]) -> None:
    names: set[str] = set()

    def without(details: Details, cluster: ClusterState) -> Config:
        nonlocal names
        names = choose(cluster)
        return {"applications": [app for app in declared(details) if app["name"] not in names]}

    if not discovery.serve_details(30):
        return  # Serve has been shut down.
    edit(without)
    for name in names:
        kv.remove(_OWNER + name)
    while not stop_waiting():
        details, cluster = discovery.read_details_and_state(30)
        discovery.clean_up(cluster)
        if names.isdisjoint(details.get("applications", ())):
            return
        time.sleep(0.1)


def declared(details: Details) -> list[dict[str, Any]]:
    """The applications to repeat in a deploy, since it deletes those that it leaves out."""
    return [
        app["deployed_app_config"]
        for app in details["applications"].values()
        if app.get("deployed_app_config") and app["status"] != "DELETING"
    ]


def edit(change: Callable[[Details, ClusterState], Config]) -> None:
    """Deploys what `change` makes of the live config.

    If anyone else deploys meanwhile, nothing happens and `change` is called again. So no edit
    undoes another, and one that is killed or stalls holds up no one.
    """
    while True:
        seen = controller.config_time()
        details, cluster = discovery.read_details_and_state(30)
        # A deploy resets the settings that it leaves out.
        config = {"target_capacity": details.get("target_capacity"), **change(details, cluster)}
        if controller.deploy(ServeDeploySchema.model_validate(config), seen):
            return
