"""Asks Serve, Ray and the board what is on this cluster. Everything here blocks."""

import contextlib

import ray
from ray._private import state
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client

from serve_app.cluster.state import gcs_store
from serve_app.cluster.state.serve_details import Details, listed_replicas, survey
from serve_app.cluster.state.views import Fleet, Node


def serve_details(timeout_s: float = 3) -> Details:
    """Empty when Serve is not running on this cluster."""
    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return {}
    details = ray.get(client._controller.get_serve_instance_details.remote(), timeout=timeout_s)
    # The host decides whether keys are required, so what Serve falls back to is not guessed.
    defaults = {"host": HTTPOptions().host, "port": HTTPOptions().port}
    return {**details, "http_options": defaults | (details.get("http_options") or {})}


def look(timeout_s: float = 3) -> Fleet:
    return look_closely(timeout_s)[1]


def look_closely(timeout_s: float) -> tuple[Details, Fleet]:
    """The fleet, and the details that it was read from."""
    # The board comes first, so that whoever wrote on it has had time to reach Serve's list.
    notices = gcs_store.read()
    details = serve_details(timeout_s)
    alive = set(listed_replicas(details))
    # Serve lists no replicas for an application that it is building, rebuilding or deleting.
    actors = {replica: card.actor for replica, card in notices.cards.items()}
    actors |= {replica: traffic.actor for replica, traffic in notices.traffic.items()}
    for replica, actor in actors.items():
        if replica not in alive and state.actors(actor).get("State") == "ALIVE":
            alive.add(replica)
    return details, survey(details, notices, nodes(), alive)


def nodes() -> tuple[Node, ...]:
    free = state.available_resources_per_node()
    return tuple(
        Node(n["NodeID"], n["Resources"], free.get(n["NodeID"], {}), n.get("Labels", {}))
        for n in ray.nodes()
        if n["Alive"]
    )


def tidy(fleet: Fleet) -> None:
    for key in fleet.litter:
        gcs_store.remove(key)
    _end_unborn(fleet)


def _end_unborn(fleet: Fleet) -> None:
    """Ends the unwanted replicas that never got a place.

    Serve would wait the whole drain limit for them, and meanwhile they could take a place.
    """
    unwanted = [f"{app}#Replica#" for app in fleet.deleting]
    for model in fleet.models.values():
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
