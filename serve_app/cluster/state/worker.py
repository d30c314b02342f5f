"""What a Drover process needs to know of the Ray worker that it runs in."""

import logging
from typing import Any

import ray

from serve_app.cluster.ray_compat import folders
from serve_app.cluster.ray_compat.disk import why_full
from serve_app.cluster.state import log_files, problems


def attach_logging(replica: str, model: str = "") -> None:
    """Sends Drover's log, the engine's included, to its own file and to wherever Serve's goes."""
    ours = logging.getLogger("drover")
    ours.parent = logging.getLogger("ray.serve")
    try:
        ours.addHandler(log_files.handler(folders.logs(), replica, model))
    except OSError as error:
        problems.note(f"`drover logs` lacks the replica {replica}", str(error))


def check_disk() -> None:
    """Blocks. Ray writes there as it starts each process."""
    problems.note(f"On {node_address()}, replicas may fail to start", why_full(folders.logs()))


def actor_id() -> str:
    return ray.get_runtime_context().get_actor_id() or ""


def node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def node() -> dict[str, Any]:
    here = node_id()
    return dict(next(node for node in ray.nodes() if node["NodeID"] == here))


def node_cpus() -> float:
    return float(node()["Resources"].get("CPU", 0))


def node_address() -> str:
    return str(ray.util.get_node_ip_address())


def granted_gpus() -> tuple[str, ...]:
    return tuple(ray.get_runtime_context().get_accelerator_ids().get("GPU", ()))
