"""Asks Serve, Ray and Drover's own records what is on this cluster. Everything here blocks."""

import time

import ray
from ray.serve.config import HTTPOptions

from serve_app.cluster.ray_compat import controller, gcs, kv
from serve_app.cluster.state import gcs_store
from serve_app.cluster.state.records import StoredState
from serve_app.cluster.state.serve_details import Details, cluster_state, listed_replicas
from serve_app.cluster.state.views import ClusterState, Node

_KEPT_S = 60
"""The stamp leaves out what rarely changes alone, such as the text of a status."""


def serve_details(timeout_s: float = 3) -> Details:
    """Empty when Serve is not running on this cluster."""
    if not (details := controller.details(timeout_s)):
        return {}
    # The host decides whether keys are required, so what Serve falls back to is not guessed.
    defaults = {"host": HTTPOptions().host, "port": HTTPOptions().port}
    return {**details, "http_options": defaults | (details.get("http_options") or {})}


def read_state(timeout_s: float = 3) -> ClusterState:
    return read_details_and_state(timeout_s)[1]


def read_details_and_state(timeout_s: float) -> tuple[Details, ClusterState]:
    # The records come first, so that whoever wrote one has had time to reach Serve's list.
    stored = gcs_store.read()
    details = serve_details(timeout_s)
    return details, _state(details, stored, nodes())


class Poller:
    """For reading again and again. Serve's details cost time for every model, so they are kept."""

    def __init__(self) -> None:
        self._stamp: int | None = None
        self._details: Details = {}
        self._guarded: object = None
        self._read_at = 0.0
        self._records: dict[str, bytes] | None = None
        self._state = ClusterState()

    def read(self, timeout_s: float = 3, *, hurry: bool = False) -> ClusterState:
        """`hurry` says that the controller may have something to do."""
        found, stamp, now = kv.get_all(), controller.stamp(timeout_s, hurry=hurry), time.monotonic()
        if stamp is None or stamp != self._stamp or now - self._read_at > _KEPT_S:
            self._details = serve_details(timeout_s)
            # The stamp changes with the controller's process, too.
            if (process := self._details.get("controller_info")) != self._guarded:
                controller.guard_proxies(timeout_s)
                self._guarded = process
            self._stamp, self._read_at, self._records = stamp, now, None
        if hurry or found != self._records or _depends_on_time(self._state):
            self._state = _state(self._details, gcs_store.parse(found), nodes())
            self._records = found
        return self._state


def _depends_on_time(cluster: ClusterState) -> bool:
    """A replica's wait counts in its state, and one that Serve does not list may end unseen."""
    models = cluster.models.values()
    return bool(cluster.deleting) or any(model.pending or not model.listed for model in models)


def _state(details: Details, stored: StoredState, here: tuple[Node, ...]) -> ClusterState:
    alive = set(listed_replicas(details))
    # Serve lists no replicas for an application that it is building, rebuilding or deleting.
    actors = {replica: report.actor for replica, report in stored.reports.items()}
    actors |= {replica: traffic.actor for replica, traffic in stored.traffic.items()}
    for replica, actor in actors.items():
        if replica not in alive and gcs.actor_is_alive(actor):
            alive.add(replica)
    return cluster_state(details, stored, here, alive)


def nodes() -> tuple[Node, ...]:
    free = gcs.available_resources()
    return tuple(
        Node(
            n["NodeID"],
            n["Resources"],
            free.get(n["NodeID"], {}),
            n.get("Labels", {}),
            n["NodeManagerAddress"],
        )
        for n in ray.nodes()
        if n["Alive"]
    )


def clean_up(cluster: ClusterState) -> None:
    """Removes stale records, and the unwanted replicas that Ray never found resources for."""
    for key in cluster.stale_keys:
        kv.remove(key)
    # Serve would wait the whole drain limit for these, and meanwhile they could take resources.
    unwanted = [(app, "") for app in cluster.deleting]
    for model in cluster.models.values():
        unwanted += [(model.name, r.id) for r in model.replicas if r.stopping and not r.node]
    gcs.kill_pending_replicas(unwanted)
