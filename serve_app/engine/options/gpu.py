"""Which devices a GPU replica uses, and how much of their memory is its own."""

import math
from collections.abc import Mapping, Sequence

from serve_app.engine.build.binary import Device
from serve_app.engine.install.gpus import why_no_gpu
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.user_args import Option, split_options
from serve_app.errors import EngineError

# For the driver's context and scratch memory on each device, which the engine does not count.
OVERHEAD = 640 * 2**20
_BY_HAND = {"--n-gpu-layers"}
_TENSORS_BY_HAND = {"--override-tensor", "--cpu-moe", "--n-cpu-moe"}
_PLACING = {"--device", "--tensor-split", "--split-mode", "--main-gpu", *_BY_HAND}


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
        gpus = [d for index, d in enumerate(gpus) if str(index) in grant.split(",")]
    if len(gpus) < wanted:
        raise EngineError(
            f"{plan.name} asks for gpus: {plan.config.gpus:g}, but {plan.binary.path} finds "
            f"{len(gpus) or 'no'} GPU on this node. {why_no_gpu(plan.binary)} "
            "See `drover doctor`, or set `gpus: 0`"
        )
    return gpus[:wanted]


def capacity(plan: Plan, device: Device) -> int:
    """The bytes that the grant holds on this device."""
    share = min(plan.config.gpus, 1.0)
    return max(0, min(device.free_bytes, int(device.total_bytes * share)) - OVERHEAD)


def placed_by_hand(plan: Plan) -> bool:
    """Whether `engine_args` says how many layers go on the GPUs."""
    return _has(plan, _BY_HAND)


def places_tensors(plan: Plan) -> bool:
    """Whether `engine_args` places some tensors. The engine then fits nothing."""
    return _has(plan, _TENSORS_BY_HAND)


def without_placement(plan: Plan) -> tuple[str, ...]:
    """`engine_args` for a build that does not see these GPUs."""
    options = split_options(plan.config.engine_args)
    return tuple(word for option in options if not _is(plan, option, _PLACING) for word in option)


def _has(plan: Plan, flags: set[str]) -> bool:
    return any(_is(plan, option, flags) for option in split_options(plan.config.engine_args))


def _is(plan: Plan, option: Option, flags: set[str]) -> bool:
    return not flags.isdisjoint(plan.binary.flags.get(option[0], ()))
