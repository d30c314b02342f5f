"""One idle Ray worker on a node, with its imports done, for the next start from zero.

Ray gives an actor an idle worker only if that has the same runtime environment and has never run
anything. So the spare comes from the node's raylet, and prepares itself in its set-up hook.
"""

import contextlib
import gc
import hashlib
import importlib
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import ray
from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray._private.grpc_utils import init_grpc_channel
from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR
from ray.core.generated import node_manager_pb2, node_manager_pb2_grpc

from serve_app.cluster import board, worker
from serve_app.cluster.records import Spare

logger = logging.getLogger("drover.scaling")
_HOOK = {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.prepare"}
_MODULES = ("ray.serve._private.replica", "serve_app.cluster.replica")
_START_S = 60
_LIFE_S = 24 * 3600
_WATCH_S = 1


def variables() -> dict[str, str]:
    """What a runtime environment needs for its workers to have a spare."""
    # A hook runs before the driver's path is known, and a worker that can't import it ends.
    probe = subprocess.run([sys.executable, "-P", "-c", "import serve_app"], capture_output=True)
    return {} if probe.returncode else dict(_HOOK)


def keep_one(*, replace: bool = False) -> None:
    """Blocks. Asks for a spare with this process's runtime environment, unless there is one.

    A node has one at most, so `replace` says whether one with another environment must give way.
    """
    if not _HOOK.items() <= os.environ.items():
        return
    serialized = ray.get_runtime_context().get_runtime_env_string()
    env = hashlib.sha256(serialized.encode()).hexdigest()[:16]
    try:
        spare = _listed()
        if not (spare and _exists(spare) and (spare.env == env or not replace)):
            board.put(_key(), Spare(env=env, asked_at=time.time()))
            _prestart(serialized)
    except Exception as error:
        logger.warning("No spare worker, so a start from zero will be slower: %r", error)


def prepare() -> None:
    """Runs first in each of Drover's workers. The one that was asked for becomes the spare."""
    chosen = False
    # Ray ends a worker whose hook raises, and this one may have been started for a replica.
    with contextlib.suppress(Exception):
        spare = _listed()
        if spare and not spare.pid and _exists(spare):
            board.put(_key(), spare.model_copy(update={"pid": os.getpid()}))
            chosen = True
            for module in _MODULES:
                importlib.import_module(module)
            # Serve ends a replica's start with a full collection, which need not visit all this.
            gc.collect()
            gc.freeze()
    threading.Thread(target=_end_unless_used, args=(chosen,), daemon=True).start()


def _key() -> str:
    return f"spare/{worker.node_id()}"


def _listed() -> Spare | None:
    text = board.get(_key())
    return Spare.model_validate_json(text) if text else None


def _exists(spare: Spare) -> bool:
    if not spare.pid:
        return time.time() - spare.asked_at < _START_S
    return spare.pid != os.getpid() and psutil.pid_exists(spare.pid)


def _end_unless_used(chosen: bool) -> None:
    deadline = time.monotonic() + (_LIFE_S if chosen else _START_S)
    installed = Path(__file__).stat().st_mtime
    while True:
        time.sleep(_WATCH_S)
        with contextlib.suppress(Exception):  # Ray's store may be away.
            listed = chosen and (spare := _listed()) and spare.pid == os.getpid()
            # After an upgrade in place, what it has imported is the old release.
            outdated = Path(__file__).stat().st_mtime != installed
            if not ray._private.worker.global_worker.actor_id.is_nil():
                if listed:
                    board.remove(_key())
                return
            if (chosen and not listed) or outdated or time.monotonic() > deadline:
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
