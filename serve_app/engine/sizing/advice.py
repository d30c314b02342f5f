"""What would make a model fit: less context, fewer slots, a smaller cache type or quantisation."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from serve_app.config.units import human
from serve_app.engine.options.plan import Plan
from serve_app.engine.sizing.companions import own_bytes
from serve_app.engine.sizing.context import longest
from serve_app.engine.sizing.sizer import Sizer, on_this_node
from serve_app.errors import DroverError

_LEAST_USEFUL = 2048
_BITS = {
    "F32": 32, "F16": 16, "BF16": 16, "Q8_0": 8.5, "Q6_K": 6.6, "Q5_K_M": 5.7, "Q5_K_S": 5.6,
    "Q4_K_M": 4.9, "Q4_K_S": 4.7, "Q4_0": 4.6, "IQ4_XS": 4.4, "Q3_K_M": 4.0, "Q2_K": 3.2,
}  # fmt: skip
"""About how many bits a weight takes in a whole model."""
_USUAL = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K")


def advice(sizer: Sizer, plan: Plan, quants: Sequence[tuple[str, int]] = ()) -> str:
    """`quants` are the source's other quantisations with their sizes, largest first.

    Where it has none, the usual ones are estimated.
    """
    where = " wholly on its GPU" if plan.gpus else ""
    if changes := list(_changes(sizer, plan, quants)):
        return f"It would fit{where} with {', or with '.join(changes)}"
    more = "more GPUs" if plan.gpus else "a node with more memory"
    return f"To fit{where} it needs a smaller quantisation or model, or {more}"


def _changes(sizer: Sizer, plan: Plan, quants: Sequence[tuple[str, int]]) -> Iterator[str]:
    context, slots, config = plan.context, plan.config.slots, plan.config
    over = sizer.overflow(context, slots)
    if 0 < on_this_node(plan) - sizer.node_memory <= plan.footprint.prompt_cache:
        yield "a smaller `prompt_cache`"
    if config.nodes > 1:
        return
    least = min(_LEAST_USEFUL, context)
    if config.total_context is None:
        if shorter := longest(sizer.overflow, slots, least, context):
            yield f"`context: {shorter}`"
        if slots > 1 and (alone := longest(sizer.overflow, 1, least, context)):
            yield "`slots: 1`" + (f" and `context: {alone}`" if alone < context else "")
    elif over < plan.footprint.kv_cache:
        yield "a smaller `total_context`"
    if kind := next((k for k in ("q8_0", "q4_0") if _fits_with_cache_type(sizer, plan, k)), None):
        yield f"`engine_args: -ctk {kind} -ctv {kind}`"
    yield from _quantisation(sizer, plan, quants, least)


def _fits_with_cache_type(sizer: Sizer, plan: Plan, kind: str) -> bool:
    words = (*plan.config.engine_args, "-ctk", kind, "-ctv", kind)
    changed = replace(sizer.plan, config=plan.config.model_copy(update={"engine_args": words}))
    with suppress(DroverError):  # Not every head size can be quantised.
        other = Sizer(changed, sizer.estimator, sizer.node_memory)
        return other.overflow(plan.context, plan.config.slots) <= 0
    return False


def _quantisation(
    sizer: Sizer, plan: Plan, quants: Sequence[tuple[str, int]], least: int
) -> Iterator[str]:
    own, about = own_bytes(plan), ""
    if len(quants) <= 1 and (bits := _BITS.get(plan.quantisation)):
        quants, about = [(tag, int(own * _BITS[tag] / bits)) for tag in _USUAL], "about "
    as_it_is = (plan.context, plan.config.slots)
    for shape in (as_it_is, (min(plan.context, 2 * least), 1)):
        over = sizer.overflow(*shape) * max(1, len(plan.gpus))
        for tag, size in quants:
            if 0 < over <= own - size:
                also = "" if shape == as_it_is else f", `slots: 1` and `context: {shape[0]}`"
                yield f"the quantisation {tag} ({about}{human(size)}){also}"
                return
