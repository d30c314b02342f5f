"""One idle Ray worker on a node, with its imports done, for the next replica.

Ray gives an actor an idle worker only if that has the same runtime environment and has never run
anything. So the spare comes from the node's raylet, and `preload.py` prepares it.
"""

import contextlib
import logging
import os
import sys
import threading
import time
from pathlib import Path

import psutil
import ray
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray._private.grpc_utils import init_grpc_channel
from ray.core.generated import node_manager_pb2, node_manager_pb2_grpc

from serve_app.cluster import worker
from serve_app.cluster.state import gcs_store
from serve_app.cluster.state.records import SpareWorker

logger = logging.getLogger("drover.scaling")
ENV_VARIABLE = "_DROVER_WORKER_ENV"
"""Holds a digest of the runtime environment, in those that can have a spare."""
_START_S = 60
_LIFE_S = 24 * 3600
_WATCH_S = 1


def own_env() -> str:
    return os.environ.get(ENV_VARIABLE, "")


def keep_one(*, replace: bool = False) -> None:
    """Blocks. Asks for a spare with this process's runtime environment, unless there is one.

    A node has one at most, so `replace` says whether one with another environment must give way.
    """
    if not (env := own_env()):
        return
    try:
        spare = _listed()
        if not (spare and _exists(spare) and (spare.env == env or not replace)):
            gcs_store.put(_key(), SpareWorker(env=env, asked_at=time.time()))
            _prestart(ray.get_runtime_context().get_runtime_env_string())
    except Exception as error:
        logger.warning("No spare worker, so the next replica will start later: %r", error)


def claim() -> bool:
    """Whether this new worker is the spare that was asked for."""
    with contextlib.suppress(Exception):  # Ray's store may be away.
        spare = _listed()
        if spare and not spare.pid and spare.env == own_env() and _exists(spare):
            gcs_store.put(_key(), spare.model_copy(update={"pid": os.getpid()}))
            return True
    return False


def watch(chosen: bool) -> None:
    """Ends this worker if it gets no actor and is not, or no longer, a good spare."""
    threading.Thread(target=_watch, args=(chosen, _sources()), daemon=True).start()


def _key() -> str:
    return f"spare/{worker.node_id()}"


def _listed() -> SpareWorker | None:
    text = gcs_store.get(_key())
    return SpareWorker.model_validate_json(text) if text else None


def _exists(spare: SpareWorker) -> bool:
    if not spare.pid:
        return time.time() - spare.asked_at < _START_S
    return spare.pid != os.getpid() and psutil.pid_exists(spare.pid)


def _sources() -> dict[str, float]:
    """Drover's imported files, and when each was written."""
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("serve_app.")]
    return {module.__file__: _written(module.__file__) for module in modules if module.__file__}


def _written(file: str) -> float:
    with contextlib.suppress(OSError):
        return Path(file).stat().st_mtime
    return 0.0


def _watch(chosen: bool, sources: dict[str, float]) -> None:
    deadline = time.monotonic() + (_LIFE_S if chosen else _START_S)
    while True:
        time.sleep(_WATCH_S)
        with contextlib.suppress(Exception):  # Ray's store may be away.
            listed = chosen and (spare := _listed()) and spare.pid == os.getpid()
            upgraded = any(_written(file) != when for file, when in sources.items())
            if not ray._private.worker.global_worker.actor_id.is_nil():
                if listed:
                    gcs_store.remove(_key())
                return
            if (chosen and not listed) or upgraded or time.monotonic() > deadline:
                os._exit(0)


def _prestart(runtime_env: str) -> None:
    node = worker.node()
    address = build_address(node["NodeManagerAddress"], node["NodeManagerPort"])
    # With no job, it outlives the driver that deployed the application.
    request = node_manager_pb2.PrestartWorkersRequest(  # type: ignore[attr-defined]
        language="PYTHON",
        runtime_env_info={"serialized_runtime_env": runtime_env},
        keep_alive_duration_secs=_LIFE_S,
        num_workers=1,
    )
    with init_grpc_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        node_manager_pb2_grpc.NodeManagerServiceStub(channel).PrestartWorkers(request, timeout=3)
