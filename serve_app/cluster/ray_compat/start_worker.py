"""What a private node's raylet runs to start a worker. It must start fast, so it imports little."""

import json
import os
import socket
import sys
from pathlib import Path

FOLDER_VARIABLE = "_DROVER_FORK_FOLDER"
PLAIN, WITH_SERVE = "plain.sock", "serve.sock"
"""The two fork servers in that folder."""
ONLY_DROVER = "only-drover"
"""While that folder has this file, no worker is one for a user's own code."""
NO_GRPC_PROXY = {"grpc_proxy": ""}
"""Serve's calls and Ray's metrics would follow `http_proxy`. To gRPC this one comes first."""
OOM_SCORE = Path("/proc/self/oom_score_adj")
_CONTEXT = "--serialized-runtime-env-context="
_READ_LATER = ("RAY_SERVE_", "_DROVER_", "__RAY_WORKER_PROCESS_SETUP_HOOK")
"""Variables that no module of the plain fork server has read yet."""


def one_loop() -> dict[str, str]:
    """Neither deployment ever blocks its loop, so Serve's extra threads would only add latency."""
    names = ("RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP")
    return {name: os.environ.get(name, "0") for name in names}


def forkable(arguments: list[str]) -> tuple[list[str], dict[str, str]] | None:
    """The worker's own arguments and variables, unless its runtime environment needs more."""
    if "--language=PYTHON" not in arguments:
        return None
    given = [word.removeprefix(_CONTEXT) for word in arguments if word.startswith(_CONTEXT)]
    context = json.loads(given[0] or "{}") if given else {}
    env = context.pop("env_vars", None) or {}
    if context.pop("py_executable", sys.executable) != sys.executable or any(context.values()):
        return None
    new = {name: value for name, value in env.items() if os.environ.get(name) != value}
    # Ray expands variables within a value.
    if not all(name.startswith(_READ_LATER) and "$" not in value for name, value in new.items()):
        return None
    return [word for word in arguments if not word.startswith((_CONTEXT, "--language="))], env


def server_for(env: dict[str, str], folder: Path) -> Path:
    """The second server has imported Serve with Drover's settings, one BLAS thread and no pandas.

    That suits Drover's workers and Serve's own, but the latter look like any other from here.
    """
    settings = {name: value for name, value in env.items() if name.startswith("RAY_SERVE_")}
    ours = settings == one_loop() and any(name.startswith("_DROVER_") for name in env)
    serves_own = not settings and (folder / ONLY_DROVER).exists()
    return folder / (WITH_SERVE if ours or serves_own else PLAIN)


def _forked(argv: list[str], env: dict[str, str]) -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(str(server_for(env, Path(os.environ[FOLDER_VARIABLE]))))
            request = {"argv": argv, "env": os.environ | env, "oom_score": OOM_SCORE.read_text()}
            server.sendall(json.dumps(request).encode() + b"\n")
            return bool(server.recv(16))
    except OSError as error:
        print(f"This worker starts without the fork server: {error}", file=sys.stderr)
        return False


def main() -> None:
    worker = forkable(sys.argv[1:])
    if not (worker and worker[0][0].endswith(".py") and _forked(*worker)):
        usual = [sys.executable, "-P", "-m", "ray._private.workers.setup_worker", *sys.argv[1:]]
        os.execv(sys.executable, usual)


if __name__ == "__main__":
    main()
