"""One idle Ray worker on a node, with its imports done, for the next start from zero.

Ray gives an actor an idle worker only if that has the same runtime environment and has never run
anything. So the spare comes from the node's raylet, and prepares itself in its set-up hook.
"""

import contextlib
import gc
import hashlib
import importlib
import os
import threading
import time

import psutil
import ray
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

from serve_app.cluster import board, worker
from serve_app.cluster.records import Spare

HOOK = {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.prepare"}
"""Variables that a replica's runtime environment needs for this."""
_MODULES = ("ray.serve._private.replica", "serve_app.cluster.replica")
_START_S = 60
_LIFE_S = 24 * 3600
_WATCH_S = 1


def keep_one(*, replace: bool = False) -> None:
    """Blocks. Asks for a spare with this process's runtime environment, unless there is one.

    A node has one at most, so `replace` says whether one with another environment must give way.
    """
    if not HOOK.items() <= os.environ.items():
        return  # The application has a hook of its own.
    serialized = ray.get_runtime_context().get_runtime_env_string()
    env = hashlib.sha256(serialized.encode()).hexdigest()[:16]
    spare = _listed()
    if spare and _exists(spare) and (spare.env == env or not replace):
        return
    board.put(_key(), Spare(env=env, asked_at=time.time()))
    _prestart(serialized)


def prepare() -> None:
    """Runs first in each of Drover's workers. The one that was asked for becomes the spare."""
    # Ray ends a worker whose hook raises, and this one may have been started for a replica.
    with contextlib.suppress(Exception):
        spare = _listed()
        if spare and not spare.pid and _exists(spare):
            board.put(_key(), spare.model_copy(update={"pid": os.getpid()}))
            threading.Thread(target=_wait_for_use, daemon=True).start()
            for module in _MODULES:
                importlib.import_module(module)
            # Serve ends a replica's start with a full collection, which need not visit all this.
            gc.collect()
            gc.freeze()


def _key() -> str:
    return f"spare/{worker.node_id()}"


def _listed() -> Spare | None:
    text = board.get(_key())
    return Spare.model_validate_json(text) if text else None


def _exists(spare: Spare) -> bool:
    if not spare.pid:
        return time.time() - spare.asked_at < _START_S
    return spare.pid != os.getpid() and psutil.pid_exists(spare.pid)


def _wait_for_use() -> None:
    """Ends this process if it is unused and no longer the node's spare."""
    deadline = time.monotonic() + _LIFE_S
    while True:
        time.sleep(_WATCH_S)
        with contextlib.suppress(Exception):  # Ray's store may be away.
            spare = _listed()
            listed = spare is not None and spare.pid == os.getpid()
            if not ray._private.worker.global_worker.actor_id.is_nil():
                if listed:
                    board.remove(_key())
                return
            if not listed or time.monotonic() > deadline:
                os._exit(0)


def _prestart(runtime_env: str) -> None:
    from ray._common.network_utils import build_address
    from ray._private.grpc_utils import init_grpc_channel
    from ray.core.generated import common_pb2, node_manager_pb2, node_manager_pb2_grpc

    node = worker.node()
    address = build_address(node["NodeManagerAddress"], node["NodeManagerPort"])
    # With no job, it outlives the driver that deployed the application.
    request = node_manager_pb2.PrestartWorkersRequest(
        language=common_pb2.PYTHON,
        runtime_env_info={"serialized_runtime_env": runtime_env},
        keep_alive_duration_secs=_LIFE_S,
        num_workers=1,
    )
    with init_grpc_channel(address) as channel:
        node_manager_pb2_grpc.NodeManagerServiceStub(channel).PrestartWorkers(request, timeout=3)
