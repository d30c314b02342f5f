"""Stops a server that `drover serve` did not start, such as one of `serve run`."""

import contextlib
from itertools import pairwise
from pathlib import Path

import psutil
from ray import serve

from serve_app.cluster.launcher import deploy
from serve_app.cluster.ray_compat import gcs
from serve_app.cluster.state import discovery, worker

_LAUNCHERS = (("serve", "run"), ("drover", "serve"), ("serve_app.cli.main", "serve"))


def stop_applications(*, now: bool) -> list[psutil.Process]:
    """Removes Drover's. If that leaves none, it returns the commands that only wait for them."""
    cluster = discovery.read_state(30)
    deploy.remove([*cluster.ingresses, *cluster.models], lambda: now)
    left = discovery.serve_details(30).get("applications", {})
    if any(app["status"] != "DELETING" for app in left.values()):
        return []
    if not (launchers := _launchers()):
        serve.shutdown()  # Its proxy would keep the port.
    return launchers


def _launchers() -> list[psutil.Process]:
    found = []
    for address, pid, connected_at in gcs.drivers():
        with contextlib.suppress(psutil.Error):  # It has ended, or is on another machine.
            process = psutil.Process(pid)
            words = [Path(word).name for word in process.cmdline()[:5]]
            is_launcher = any(pair in _LAUNCHERS for pair in pairwise(words))
            # A pid that has been given to another process is younger than the job.
            here = address == worker.node_address() and process.create_time() <= connected_at + 1
            if is_launcher and here:
                found.append(process)
    return found
