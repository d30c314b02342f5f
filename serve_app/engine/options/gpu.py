"""Which devices a GPU replica uses, and how much of the model fits its share of them."""

import logging
import math
from collections.abc import Mapping, Sequence

from serve_app.engine.build.binary import Device
from serve_app.engine.options.plan import Plan
from serve_app.errors import ConfigError, EngineError

logger = logging.getLogger("drover.engine")

# An allowance for the driver's context and the compute buffers, on each device.
_OVERHEAD = 640 * 2**20
_EVERY_LAYER = "999"


def granted(plan: Plan, listed: Sequence[Device], environ: Mapping[str, str]) -> list[Device]:
    """Those of the listed GPUs that Ray gave to this replica."""
    wanted = math.ceil(plan.config.gpus)
    gpus = list(listed)
    native = [d for d in gpus if not d.name.startswith("Vulkan")]
    grant = environ.get("CUDA_VISIBLE_DEVICES") or environ.get("HIP_VISIBLE_DEVICES")
    if native:
        gpus = native
    elif grant and len(gpus) > wanted:
        # Vulkan ignores the variables through which Ray hides the other GPUs.
        gpus = [d for d in gpus if d.name.removeprefix("Vulkan") in grant.split(",")]
    if len(gpus) < wanted:
        raise EngineError(
            f"{plan.name} asks for gpus: {plan.config.gpus:g}, but {plan.binary.path} finds "
            f"{len(gpus) or 'no'} GPU on this node. Check the driver and that this is a GPU build "
            "(`drover doctor`, DROVER_LLAMA_SERVER), or set `gpus: 0`"
        )
    return gpus[:wanted]


def capacity(plan: Plan, device: Device) -> int:
    """The bytes of weights and KV cache that the grant holds on this device."""
    share = min(plan.config.gpus, 1.0)
    return max(0, min(device.free_bytes, int(device.total_bytes * share)) - _OVERHEAD)


def offload(plan: Plan, gpus: Sequence[Device]) -> dict[str, str | None]:
    """Flags that put on the GPUs as much of the weights and KV cache as the grant holds."""
    share = min(plan.config.gpus, 1.0)
    available = sum(capacity(plan, device) for device in gpus)
    need = plan.weights_bytes + plan.kv_bytes
    if need <= available:
        return {"--n-gpu-layers": _EVERY_LAYER, "--fit": "off"}

    layers = plan.layers * available // need
    figures = (
        f"{plan.name} needs {_gib(plan.weights_bytes)} for weights and {_gib(plan.kv_bytes)} for "
        f"its KV cache, and gpus: {plan.config.gpus:g} leaves {_gib(available)} of "
        f"{', '.join(d.description or d.name for d in gpus)}"
    )
    remedy = "raise `gpus`, lower `context` or `slots`, or choose a smaller quantisation"
    if not layers:
        # Memory that another process holds may come free; a share that is too small will not.
        in_use = any(d.free_bytes < 0.9 * d.total_bytes * share for d in gpus)
        raise (EngineError if in_use else ConfigError)(
            f"{figures}, too little for a layer: {remedy}"
        )
    logger.warning("%s, so part of it runs on the CPU, slowly: %s", figures, remedy)
    if share == 1 and "--fit" in plan.binary.flags:
        # With whole devices the engine's own fitting is better: it knows each tensor.
        return {"--fit": "on"}
    return {"--n-gpu-layers": str(layers), "--fit": "off"}


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
