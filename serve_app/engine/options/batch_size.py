"""A batch that a CPU reads in about a second, since streams get one token for each batch."""

import math
import re

from serve_app.engine.options.plan import Plan

_BATCH_S = 1.0
_OPERATIONS_PER_THREAD_S = 75e9
_ATTENTION_SLOWDOWN = 3
_DEEPEST = 4096
_SMALLEST = 64
_ROWS_PER_THREAD = 1024
"""Tokens times heads. With fewer than this for each thread, long prompts are read more slowly."""


def cpu_batch_size(plan: Plan, threads: float, largest: int) -> int:
    """A power of two up to `largest`. Only `low_latency` gives up reading speed for it."""
    config, bits = plan.config, re.search(r"\d+", plan.quantisation)
    # Each expert sees only a part of a batch, and a draft's tokens take room in it.
    if config.gpus or config.nodes > 1 or plan.experts or config.speculates:
        return largest
    # The engine cuts a fill-in-the-middle prompt to one batch.
    if plan.infill or any("fim_pre_token_id" in word for word in config.engine_args):
        return largest
    # A sliding window's cache shrinks with the batch, and a saved one may then not fit.
    if config.kv_store:
        return largest
    if not (bits and plan.weights_bytes and plan.heads):
        return largest
    parameters = 8 * plan.weights_bytes / (int(bits[0]) + 0.5)
    # A layer has about 12 x width x width parameters.
    attention = 4 * math.sqrt(parameters * plan.layers / 12) * min(plan.context, _DEEPEST)
    operations = 2 * parameters + _ATTENTION_SLOWDOWN * attention
    tokens = _BATCH_S * threads * _OPERATIONS_PER_THREAD_S / operations
    efficient = 0 if config.profile == "low_latency" else _ROWS_PER_THREAD * threads / plan.heads
    # Every slot that writes takes one place in the batch.
    least = max(_SMALLEST, 4 * config.slots, efficient)
    size = largest
    while size > tokens and size // 2 >= least:
        size //= 2
    return size
