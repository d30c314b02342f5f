"""Runs one Ray node that listens on loopback and contacts nothing outside this machine.

Started by `launcher/local_node.py` with its settings as JSON. It prints the node's address, and
ends all of Ray's processes when its standard input closes, which a killed parent causes too. If
a vital one ends first, it prints which, and does the same.
"""

import contextlib
import json
import os
import select
import signal
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

import psutil
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams

from serve_app.cluster.ray_compat import dashboard, fork_server, kv, sessions
from serve_app.cluster.ray_compat.disk import prune
from serve_app.cluster.ray_compat.processes import end_session
from serve_app.engine.build.commands import describe_exit

# The raylet ends with either of its agents. Serve replaces its own actors.
_VITAL = ("gcs_server", "raylet")
_LOG_BYTES, _PRUNE_EVERY_S = 200 * 2**20, 300


class QuietNode(Node):
    def start_api_server(self, **options: Any) -> None:
        """Left to `dashboard.py`."""


def main() -> None:
    settings = json.loads(sys.argv[1]) | fork_server.start()
    head = settings.get("gcs_address") is None
    # Ray's children inherit these, and must neither hold the pipes open nor write to them.
    parent, answer = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    ensure_token_if_auth_enabled(create_token_if_missing=head)
    defaults: dict[str, Any] = {
        "node_ip_address": "127.0.0.1",
        # Drover moves almost nothing through the object store, whose default is 30% of memory.
        "object_store_memory": min(2**31, psutil.virtual_memory().total // 8),
    }
    params = RayParams(
        dashboard_host="127.0.0.1",
        dashboard_port=None,  # 8265, or the next that is free
        no_monitor=True,  # It adds and removes nodes, which one machine can't.
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        **defaults | settings,
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        node = QuietNode(
            params, head=head, shutdown_at_exit=False, spawn_reaper=True, ray_init_cluster=head
        )
        found = {"address": node.gcs_address, "id": node.node_id, "logs": node._logs_dir}
        with contextlib.ExitStack() as stack:
            if head:
                stack.enter_context(sessions.claim(Path(node._logs_dir).parent))
                found["dashboard"] = dashboard.stand_in(node)
                kv.put(kv.PRIVATE, "yes")
            print(json.dumps(found), file=answer, flush=True)
            threading.Thread(target=_keep_pruning, args=[Path(node._logs_dir)], daemon=True).start()
            if loss := _until_lost(node, parent):
                print(loss, file=answer, flush=True)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # Replicas have drained by now. Ray's own shutdown would leave their children behind.
        end_session(os.getpid())


def _until_lost(node: Node, parent: IO[str]) -> str:
    """Which vital process has ended, or nothing if the parent has."""
    vital = [(kind, each.process) for kind in _VITAL for each in node.all_processes.get(kind, ())]
    while not select.select([parent], [], [], 1)[0]:
        for kind, process in vital:
            if process.poll() is not None:
                return f"Ray's {kind} {describe_exit(process.returncode)}"
    return ""


def _keep_pruning(logs: Path) -> None:
    while True:
        time.sleep(_PRUNE_EVERY_S)
        try:
            prune(logs, _LOG_BYTES)
        except OSError as error:
            print(f"Old logs can't be deleted: {error}", flush=True)


if __name__ == "__main__":
    main()
