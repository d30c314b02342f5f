"""What a Drover process needs to know of the Ray worker that it runs in."""

import logging

import ray


def attach_logging() -> None:
    """Sends Drover's log, the engine's included, wherever Serve sends this replica's."""
    ours = logging.getLogger("drover")
    ours.parent = logging.getLogger("ray.serve")


def actor_id() -> str:
    return ray.get_runtime_context().get_actor_id() or ""


def node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def node_cpus() -> float:
    here = node_id()
    nodes = ray.nodes()
    return float(next(n["Resources"].get("CPU", 0) for n in nodes if n["NodeID"] == here))


def node_address() -> str:
    return str(ray.util.get_node_ip_address())


def granted_gpus() -> tuple[str, ...]:
    return tuple(ray.get_runtime_context().get_accelerator_ids().get("GPU", ()))
