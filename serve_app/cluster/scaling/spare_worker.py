"""One idle Ray worker on a node, with its imports done, for the next replica.

Ray gives an actor an idle worker only if that has the same runtime environment and has never run
anything. So the spare comes from the node's raylet, and `preload.py` prepares it.
"""

import os
import threading
import time

import psutil

from serve_app.cluster.ray_compat import kv, speedups, workers
from serve_app.cluster.state import gcs_store, problems, worker
from serve_app.cluster.state.records import SPARE, WORKER_ENV_VARIABLE, SpareWorker

NONE_KEPT = "No spare worker is kept, so the next replica will start later"
_START_S = 60
_LIFE_S = 24 * 3600
_WATCH_S = 1


def own_env() -> str:
    return os.environ.get(WORKER_ENV_VARIABLE, "")


def keep_one(*, replace: bool = False) -> None:
    """Blocks. Asks for a spare with this process's runtime environment, unless there is one.

    A node has one at most, so `replace` says whether to end one with another environment.
    """
    if not (env := own_env()) or not speedups.enabled():
        return
    with problems.tolerated(NONE_KEPT):
        spare = _listed()
        if not (spare and _exists(spare) and (spare.env == env or not replace)):
            gcs_store.put(_key(), SpareWorker(env=env, asked_at=time.time()))
            with speedups.guarded():
                workers.prestart(worker.node(), _LIFE_S)


def claim() -> bool:
    """Whether this new worker is the spare that was asked for."""
    with problems.tolerated(NONE_KEPT):
        spare = _listed()
        if spare and not spare.pid and spare.env == own_env() and _exists(spare):
            gcs_store.put(_key(), spare.model_copy(update={"pid": os.getpid()}))
            return True
    return False


def watch(chosen: bool) -> None:
    """Ends this worker if it stays idle and is not the spare, or Drover's files have changed."""
    threading.Thread(
        target=_watch, args=(chosen, workers.module_times("serve_app.")), daemon=True
    ).start()


def _key() -> str:
    return SPARE + worker.node_id()


def _listed() -> SpareWorker | None:
    text = kv.get(_key())
    return SpareWorker.model_validate_json(text) if text else None


def _exists(spare: SpareWorker) -> bool:
    if not spare.pid:
        return time.time() - spare.asked_at < _START_S
    return spare.pid != os.getpid() and psutil.pid_exists(spare.pid)


def _watch(chosen: bool, sources: dict[str, float]) -> None:
    deadline = time.monotonic() + (_LIFE_S if chosen else _START_S)
    while True:
        time.sleep(_WATCH_S)
        with problems.tolerated(NONE_KEPT):
            listed = chosen and (spare := _listed()) and spare.pid == os.getpid()
            upgraded = any(workers.written(file) != when for file, when in sources.items())
            if workers.has_actor():
                if listed:
                    kv.remove(_key())
                return
            if (chosen and not listed) or upgraded or time.monotonic() > deadline:
                os._exit(0)
