"""Runs one Ray node that listens on loopback and contacts nothing outside this machine.

Started by `launcher/local_node.py` with its settings as JSON. It prints the node's address, and
ends all of Ray's processes when its standard input closes, which a killed parent causes too.
"""

import contextlib
import json
import os
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.node import Node
from ray._private.parameter import RayParams


class QuietNode(Node):
    def start_api_server(self, **options: Any) -> None:
        with _home_that_names_no_cloud(Path(self._session_dir)):
            super().start_api_server(**options)


@contextlib.contextmanager
def _home_that_names_no_cloud(session: Path) -> Iterator[None]:
    """Ray's dashboard asks the cloud metadata addresses who it is, unless its home has this file.

    Only the dashboard gets that home. Replicas need the real one for their caches and credentials.
    """
    home = Path(tempfile.mkdtemp(prefix="home-", dir=session))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").mkdir()
    (home / ".ray" / "auth_token").symlink_to(Path.home() / ".ray" / "auth_token")
    before = dict(os.environ)
    os.environ.update(HOME=str(home), PYTHONUSERBASE=site.getuserbase())
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def main() -> None:
    settings = json.loads(sys.argv[1])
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
        found = {"address": node.gcs_address, "dashboard": node.webui_url, "id": node.node_id}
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
