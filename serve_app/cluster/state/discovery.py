"""Asks Serve, Ray and the board what is on this cluster. Everything here blocks."""

import contextlib

import ray
from ray._private import state
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client

from serve_app.cluster.state import gcs_store
from serve_app.cluster.state.serve_details import Details, cluster_state, listed_replicas
from serve_app.cluster.state.views import ClusterState, Node


def serve_details(timeout_s: float = 3) -> Details:
    """Empty when Serve is not running on this cluster."""
    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return {}
    details = ray.get(client._controller.get_serve_instance_details.remote(), timeout=timeout_s)
    # The host decides whether keys are required, so what Serve falls back to is not guessed.
    defaults = {"host": HTTPOptions().host, "port": HTTPOptions().port}
    return {**details, "http_options": defaults | (details.get("http_options") or {})}


def read_state(timeout_s: float = 3) -> ClusterState:
    return read_details_and_state(timeout_s)[1]


def read_details_and_state(timeout_s: float) -> tuple[Details, ClusterState]:
    """The fleet, and the details that it was read from."""
    # The board comes first, so that whoever wrote on it has had time to reach Serve's list.
    stored = gcs_store.read()
    details = serve_details(timeout_s)
    alive = set(listed_replicas(details))
    # Serve lists no replicas for an application that it is building, rebuilding or deleting.
    actors = {replica: report.actor for replica, report in stored.reports.items()}
    actors |= {replica: traffic.actor for replica, traffic in stored.traffic.items()}
    for replica, actor in actors.items():
        if replica not in alive and state.actors(actor).get("State") == "ALIVE":
            alive.add(replica)
    return details, cluster_state(details, stored, nodes(), alive)


def nodes() -> tuple[Node, ...]:
    free = state.available_resources_per_node()
    return tuple(
        Node(n["NodeID"], n["Resources"], free.get(n["NodeID"], {}), n.get("Labels", {}))
        for n in ray.nodes()
        if n["Alive"]
    )


def clean_up(cluster: ClusterState) -> None:
    for key in cluster.stale_keys:
        gcs_store.remove(key)
    _kill_unplaced(cluster)


def _kill_unplaced(cluster: ClusterState) -> None:
    """Ends the unwanted replicas that never got a place.

    Serve would wait the whole drain limit for them, and meanwhile they could take a place.
    """
    unwanted = [f"{app}#Replica#" for app in cluster.deleting]
    for model in cluster.models.values():
        unwanted += [
            f"{model.name}#Replica#{r.id}" for r in model.replicas if r.stopping and not r.node
        ]
    if not unwanted:
        return
    prefixes = tuple(f"SERVE_REPLICA::{name}" for name in unwanted)
    for actor in state.actors(actor_state_name="PENDING_CREATION").values():
        if actor["Name"].startswith(prefixes):
            with contextlib.suppress(ValueError):
                ray.kill(ray.get_actor(actor["Name"], namespace="serve"))
