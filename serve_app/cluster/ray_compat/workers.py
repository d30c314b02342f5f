"""Ray's worker processes, before they run an actor.

Only speed-ups use this. So each function imports what it needs, and can fail alone on another Ray.
"""

import contextlib
import importlib
import sys
from pathlib import Path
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


def module_times(prefix: str) -> dict[str, float]:
    """The files of the imported modules whose names begin so, and when each was written."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(prefix)]
    files = (vars(module).get("__file__") for module in modules if hasattr(module, "__dict__"))
    return {file: written(file) for file in files if file}


def written(file: str) -> float:
    with contextlib.suppress(OSError):
        return Path(file).stat().st_mtime
    return 0.0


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
