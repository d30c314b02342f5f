"""The set-up hook of Drover's workers. It imports Serve in less time and memory than Ray would."""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import serve_app
from serve_app.cluster.ray_compat import speedups, workers
from serve_app.cluster.scaling import spare_worker
from serve_app.cluster.state.records import WORKER_ENV_VARIABLE, digest


def variables(runtime_env: Mapping[str, Any]) -> dict[str, str]:
    """What to add to a runtime environment. Nothing, where the hook could do harm."""
    if speedups.enabled():
        with speedups.guarded():
            hook = workers.hook_variable()
            if hook not in runtime_env.get("env_vars", {}) and _importable_at_start():
                return {hook: f"{__name__}.run", WORKER_ENV_VARIABLE: digest(runtime_env)}
    return {}


def _importable_at_start() -> bool:
    """A hook runs before the driver's path is known, and might find another copy, or none."""
    probe = [sys.executable, "-P", "-c", "import serve_app; print(serve_app.__file__)"]
    found = subprocess.run(probe, capture_output=True, text=True).stdout.strip()
    return bool(found) and os.path.realpath(found) == os.path.realpath(serve_app.__file__)


def run() -> None:
    # Ray ends a worker whose hook raises. The actor's own imports will report any real fault.
    with contextlib.suppress(Exception), speedups.guarded(), _lean():
        chosen = spare_worker.claim()
        workers.import_serve_replica()
        if chosen:
            importlib.import_module("serve_app.cluster.deployments.replica")
        spare_worker.watch(chosen)


@contextlib.contextmanager
def _lean() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        # Where pandas is installed, Serve loads it only to encode data frames.
        if "pandas" not in sys.modules:
            sys.modules["pandas"] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "pandas")
        # Ray sets this only with the first task, and numpy would start a thread for each core.
        if "OMP_NUM_THREADS" not in os.environ:
            os.environ["OMP_NUM_THREADS"] = "1"
            undo.callback(os.environ.pop, "OMP_NUM_THREADS")
        # Modules never become garbage, so no collection need visit them, now or later.
        gc.disable()
        undo.callback(gc.enable)
        undo.callback(gc.freeze)
        yield
