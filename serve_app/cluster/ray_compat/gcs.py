"""What Ray's GCS knows of actors, jobs and resources. Every call blocks."""

import contextlib
import os
from collections.abc import Iterable

import ray
from ray._private import ray_constants, services, state

HEAD_RESOURCE = "node:__internal_head__"


def address() -> str:
    return str(ray.get_runtime_context().gcs_address)


def actor_is_alive(actor_id: str) -> bool:
    return bool(state.actors(actor_id).get("State") == "ALIVE")


def job_is_dead(job_id: str | None) -> bool:
    return any(job["JobID"] == job_id and job["IsDead"] for job in state.jobs())


def drivers() -> list[tuple[str, int, float]]:
    """The address, pid and start time of each process that is connected to run a job."""
    return [
        (job["DriverIPAddress"], job["DriverPid"], job["StartTime"] / 1000)
        for job in state.jobs()
        if not job["IsDead"]
    ]


def available_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    return dict(state.available_resources_per_node())


def can_add_nodes() -> bool:
    """Whether Ray's autoscaler manages this cluster."""
    config = state.state.get_cluster_config()
    return any(group.max_count for group in getattr(config, "node_group_configs", ()))


def kill_pending_replicas(replicas: Iterable[tuple[str, str]]) -> None:
    """Takes pairs of an application and a replica id. An empty id means all of its replicas."""
    if names := tuple(f"SERVE_REPLICA::{app}#Replica#{replica}" for app, replica in replicas):
        for actor in state.actors(actor_state_name="PENDING_CREATION").values():
            if actor["Name"].startswith(names):
                with contextlib.suppress(ValueError):  # It has gone meanwhile.
                    ray.kill(ray.get_actor(actor["Name"], namespace="serve"))


def stay_on_loopback(address: str) -> None:
    """Ray would swap 127.0.0.1 for this machine's address, where a private cluster is not."""
    private = {found for found in services.find_gcs_addresses() if found.startswith("127.0.0.1:")}
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or next(iter(private), address)
    if address.replace("localhost", "127.0.0.1") in private:
        ray_constants.ENABLE_RAY_CLUSTER = False
