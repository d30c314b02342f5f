"""The set-up hook of Drover's workers. It imports Serve in less time and memory than Ray would."""

import importlib
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import serve_app
from serve_app.cluster.ray_compat import imports, speedups, workers
from serve_app.cluster.scaling import spare_worker
from serve_app.cluster.state import problems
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
    with problems.tolerated("This worker starts slowly"), speedups.guarded(), imports.lean():
        chosen = spare_worker.claim()
        workers.import_serve_replica()
        if chosen:
            importlib.import_module("serve_app.cluster.deployments.replica")
        spare_worker.watch(chosen)
