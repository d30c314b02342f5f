"""Runs one Ray node that listens on loopback and contacts nothing outside this machine.

Started by `launcher/local_node.py` with its settings as JSON. It prints the node's address, and
ends all of Ray's processes when its standard input closes, which a killed parent causes too.
"""

import contextlib
import json
import os
import signal
import sys
from typing import Any

import psutil
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams

from serve_app.cluster.ray_compat import dashboard, fork_server, kv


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
    params = RayParams(
        node_ip_address="127.0.0.1",
        dashboard_host="127.0.0.1",
        dashboard_port=None,  # 8265, or the next that is free
        no_monitor=True,  # It adds and removes nodes, which one machine can't.
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        # Drover moves almost nothing through the object store, whose default is 30% of memory.
        **{"object_store_memory": min(2**31, psutil.virtual_memory().total // 8), **settings},
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        node = QuietNode(
            params, head=head, shutdown_at_exit=False, spawn_reaper=True, ray_init_cluster=head
        )
        found = {"address": node.gcs_address, "id": node.node_id}
        if head:
            found["dashboard"] = dashboard.stand_in(node)
            kv.put(kv.PRIVATE, "yes")
        print(json.dumps(found | {"logs": node._logs_dir}), file=answer, flush=True)
        parent.read()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants()


def _end_descendants() -> None:
    # Replicas have drained by now. Ray's own shutdown would leave their children without an owner.
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(descendants, timeout=5)


if __name__ == "__main__":
    main()
