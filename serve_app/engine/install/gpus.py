"""The GPUs that this node's engine can really use, and why it can't use the others."""

import os
from collections.abc import Callable

from serve_app.engine.build.binary import Binary, Device, devices
from serve_app.engine.build.libraries import gpu_libraries, missing_libraries
from serve_app.engine.hardware.gpus import SELECTORS, Gpu, find_gpus
from serve_app.engine.install.find import find_engine, override
from serve_app.errors import DroverError


def usable_gpus(*, report: Callable[[str], None], warn: Callable[[str], None]) -> list[Device]:
    """The devices that the GPU engine lists. It is installed if a GPU is there to use it."""
    present = find_gpus()
    gpus = [gpu for gpu in present if not gpu.integrated]
    promising = any(not gpu.problem for gpu in gpus)
    found: list[Device] = []
    cause = ""
    if promising or override():
        try:
            binary = find_engine(gpu=True, report=report, install=promising)
            found = devices(binary, os.environ)
            cause = why_no_gpu(binary) if promising and not found else ""
        except DroverError as error:
            cause = error.message
    if promising and not found:
        warn(f"{', '.join(gpu.name for gpu in gpus if not gpu.problem)} is not used. {cause}")
    elif len(found) < len(gpus):
        for gpu in gpus:
            if gpu.problem and not (gpu.hidden and found):  # Picking some GPUs is no fault.
                warn(_unusable(gpu))
    elif present and not found:
        report(f"{present[0].name} is not used: {present[0].obstacle}")
    return found


def why_no_gpu(binary: Binary) -> str:
    """A sentence on the likely cause, for an engine that lists too few GPUs."""
    gpus = find_gpus()
    if not gpus:
        return "This node shows no GPU; a container must be started with them, as by --gpus all."
    best = min(gpus, key=lambda gpu: (gpu.integrated, bool(gpu.problem), gpu.hidden))
    if best.obstacle:
        return _unusable(best)
    engine = f"The engine at {binary.path} ({binary.origin})"
    if missing := missing_libraries(binary.path):
        return f"{engine} cannot load its GPU back end: {missing}."
    remedy = (
        f"use a build for it, or stop using {override()}"
        if override()
        else "`drover engine upgrade` may install one"
    )
    if not gpu_libraries(binary.path):
        return f"{engine} seems to have no {best.back_end} back end for {best.name}; {remedy}."
    if broken := next((g for g in gpus if g.problem and not (g.hidden or g.integrated)), None):
        return _unusable(broken)
    names = [name for name in SELECTORS[best.back_end] if name in os.environ]
    limits = "".join(f", or {name}={os.environ[name]} may name no GPU" for name in names)
    return f"{engine} may not support {best.name} or its driver{limits}; see `drover doctor`."


def _unusable(gpu: Gpu) -> str:
    return f"{gpu.name} cannot be used: {gpu.obstacle}."
