"""What a config made from the environment depends on, besides the variables."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from serve_app.engine.build.binary import devices
from serve_app.engine.hardware import resources
from serve_app.engine.hardware.gpus import find_gpus
from serve_app.engine.install.find import find_engine
from serve_app.errors import EngineError

DATA = "/data"
RUNPOD_CACHE = "/runpod-volume/huggingface-cache/hub"
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST", "RUNPOD_POD_ID", "SPACE_ID")


@dataclass(frozen=True)
class Machine:
    cpus: int
    """The cgroup's quota, else the logical CPUs."""
    cores: int
    """Physical cores, within that quota."""
    memory: int
    gpus: int = 0
    container: bool = False
    has_data: bool = False
    has_runpod_cache: bool = False


def this_machine() -> Machine:
    cpus = max(1, int(resources.usable_cpus()))
    return Machine(
        cpus=cpus,
        cores=max(1, min(len(resources.topology()), cpus)),
        memory=resources.total_memory(),
        gpus=_gpus(),
        container=any(map(os.path.exists, _CONTAINER_FILES))
        or any(map(os.environ.get, _CONTAINER_VARIABLES)),
        has_data=Path(DATA).is_dir() and os.access(DATA, os.W_OK),
        has_runpod_cache=os.access(RUNPOD_CACHE, os.R_OK),
    )


def _gpus() -> int:
    # The workers and Spaces that Drover stands in for use only NVIDIA's.
    count = sum(gpu.back_end == "cuda" and not gpu.problem for gpu in find_gpus())
    if count:
        # A CPU build ignores the GPUs. With no engine yet, a GPU build will be installed.
        with suppress(EngineError):
            count = min(count, len(devices(find_engine(gpu=True, install=False), os.environ)))
    return count
