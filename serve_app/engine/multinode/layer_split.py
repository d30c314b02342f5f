"""How a model's layers are divided between the memories of several nodes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from serve_app.config.units import human
from serve_app.engine.build.binary import Device
from serve_app.engine.hardware import resources
from serve_app.engine.options import gpu
from serve_app.engine.options.plan import Plan
from serve_app.errors import EngineError

_LAYER = re.compile(r"blk\.(\d+)\.")
# An allowance for the program and its compute buffers.
_OVERHEAD = 256 * 2**20
# Ray kills workers on a node whose memory is fuller than this.
_RAY_MEMORY_THRESHOLD = 0.95


@dataclass(frozen=True)
class DeviceMemory:
    """The memory of one device that a model may fill."""

    node: str
    device: str
    size: int


def free_memory(node: str, plan: Plan, gpus: Sequence[Device]) -> list[DeviceMemory]:
    """What this node has free now: its share of its GPUs, or else its RAM."""
    if gpus:
        return [DeviceMemory(node, device.name, gpu.capacity(plan, device)) for device in gpus]
    reserved = int(resources.total_memory() * (1 - _RAY_MEMORY_THRESHOLD)) + _OVERHEAD
    return [DeviceMemory(node, "CPU", max(0, resources.available_memory() - reserved))]


def block_sizes(plan: Plan) -> tuple[list[int], int]:
    """The bytes of each block (layers, then output), and of what stays on the first node."""
    layers, output = [0] * plan.layers, 0
    for name, size in plan.tensors.items():
        if (match := _LAYER.match(name)) and int(match[1]) < plan.layers:
            layers[int(match[1])] += size
        elif name.startswith(("output", "cls")):
            output += size
    fixed = plan.weights_bytes - sum(layers) - output
    embeddings = plan.tensors.get("token_embd.weight", 0)
    if plan.task == "generate" and "output.weight" not in plan.tensors:
        output += embeddings  # A tied output layer is a second copy of the embeddings.
    if plan.config.gpus:
        fixed -= embeddings  # The embeddings stay in RAM, not on a GPU.
    elif plan.task == "generate":
        fixed += plan.config.prompt_cache + plan.footprint.checkpoints
    return [*(size + plan.footprint.kv_cache // plan.layers for size in layers), output], fixed


def divide(blocks: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...] | None:
    """How many consecutive blocks each memory takes, or None if they can't fit.

    As few as possible stay empty. Then the least sum of load squared over size wins, which is
    the division that comes closest to filling them all equally.
    """
    ends = [0, *accumulate(blocks)]
    # For each number of blocks placed, the best way: (memories left empty, cost, counts).
    best: dict[int, tuple[int, float, tuple[int, ...]]] = {0: (0, 0.0, ())}
    for size in sizes:
        before, best = best, {}
        for first, (empty, cost, counts) in before.items():
            for last in range(first, len(ends)):
                if (load := ends[last] - ends[first]) > size:
                    break
                candidate = (
                    empty + (not load),
                    cost + load**2 / (size or 1),
                    (*counts, last - first),
                )
                best[last] = min(candidate, best.get(last, candidate))
    return best[len(blocks)][2] if len(blocks) in best else None


def split(
    plan: Plan, own: Sequence[DeviceMemory], others: Sequence[DeviceMemory]
) -> tuple[list[int], list[int]]:
    """The blocks for each of the first node's devices, and for each of the others."""
    blocks, fixed = block_sizes(plan)
    local, remote = [memory.size for memory in own], [memory.size for memory in others]
    local[0] -= fixed
    # llama.cpp gives the CPU the first layers. A GPU can have the last ones, and then the logits
    # do not cross the network.
    if plan.config.gpus:
        if counts := divide(blocks, remote + local):
            return list(counts[len(remote) :]), list(counts[: len(remote)])
    elif counts := divide(blocks, local + remote):
        return list(counts[:1]), list(counts[1:])
    every = [*own, *others]
    free = ", ".join(f"{human(memory.size)} on {memory.node} ({memory.device})" for memory in every)
    raise EngineError(
        f"{plan.name} does not fit its {plan.config.nodes} nodes. It needs "
        f"{human(sum(blocks) + fixed)}, in whole layers of up to {human(max(blocks))}: that "
        f"includes {human(plan.footprint.kv_cache)} of KV cache, and {human(fixed)} that must be "
        f"on the first node. They have room for {human(sum(m.size for m in every))}: {free}. "
        "Raise `nodes`, lower `context`, `slots` or `prompt_cache`, or choose a smaller "
        "quantisation"
    )
