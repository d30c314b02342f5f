"""Where Ray keeps a node's logs."""

from pathlib import Path

import ray
from ray._common.utils import get_default_ray_temp_dir


def logs() -> Path:
    """Of the node that this process is connected to."""
    node = ray._private.worker._global_node
    assert node is not None
    return Path(node.get_logs_dir_path())


def last_logs() -> Path:
    """Of the last cluster that started on this machine."""
    return Path(get_default_ray_temp_dir(), "session_latest", "logs")
