"""Reads Drover's log on every node of a cluster."""

from collections.abc import Callable

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from serve_app.cluster.ray_compat import folders
from serve_app.cluster.state import discovery, worker
from serve_app.cluster.state.log_files import LogEntry, Offsets, read_new
from serve_app.cluster.state.serve_details import cause

_TIMEOUT_S = 30


def _read_here(offsets: Offsets, model: str, most: int) -> tuple[list[LogEntry], Offsets]:
    return read_new(folders.logs(), offsets, model, most)


class NodeLogs:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._offsets: dict[str, Offsets] = {}
        self._task = ray.remote(_read_here)

    def read(self, model: str, most: int) -> list[LogEntry]:
        """What is new since the last call."""
        here = worker.node_id()
        running = {
            node.id: self._task.options(
                num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
            ).remote(self._offsets.get(node.id, {}), model, most)
            for node in discovery.nodes()
            if node.id != here
        }
        entries, self._offsets[here] = _read_here(self._offsets.get(here, {}), model, most)
        for node, task in running.items():
            try:
                more, self._offsets[node] = ray.get(task, timeout=_TIMEOUT_S)
                entries += more
            except ray.exceptions.RayError as error:
                self._warn(f"the log of node {node[:8]} can't be read: {cause(str(error))}")
        return sorted(entries)[-most:]
