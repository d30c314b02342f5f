"""Ray's worker processes, before they run an actor.

Only speed-ups use this. So each function imports what it needs, and can fail alone on another Ray.
"""

import importlib
from typing import Any

import ray


def hook_variable() -> str:
    """The environment variable that names a function for each new worker to run."""
    from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

    return WORKER_PROCESS_SETUP_HOOK_ENV_VAR


def import_serve_replica() -> None:
    importlib.import_module("ray.serve._private.replica")


def has_actor() -> bool:
    return not ray._private.worker.global_worker.actor_id.is_nil()


def prestart(node: dict[str, Any], keep_alive_s: int) -> None:
    """Has the node's raylet start an idle worker with this process's runtime environment."""
    from ray._common.network_utils import build_address  # type: ignore[attr-defined]
    from ray._private.grpc_utils import init_grpc_channel
    from ray.core.generated import node_manager_pb2, node_manager_pb2_grpc

    address = build_address(node["NodeManagerAddress"], node["NodeManagerPort"])
    runtime_env = ray.get_runtime_context().get_runtime_env_string()
    # With no job, it outlives the driver that deployed the application.
    request = node_manager_pb2.PrestartWorkersRequest(  # type: ignore[attr-defined]
        language="PYTHON",
        runtime_env_info={"serialized_runtime_env": runtime_env},
        keep_alive_duration_secs=keep_alive_s,
        num_workers=1,
    )
    with init_grpc_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        node_manager_pb2_grpc.NodeManagerServiceStub(channel).PrestartWorkers(request, timeout=3)
