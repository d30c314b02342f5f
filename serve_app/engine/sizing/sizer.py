"""Gives a plan its context, slots, prompt cache and place on the GPUs, or says why it can't run."""

from dataclasses import replace
from functools import partial

from serve_app.config.model import DEFAULT_CONTEXT
from serve_app.config.units import human
from serve_app.engine.options import gpu
from serve_app.engine.options.plan import Plan
from serve_app.engine.sizing.context import CONTEXTS, Limits, Shape, choose, longest
from serve_app.engine.sizing.estimate import Estimator
from serve_app.engine.sizing.footprint import Meter, conversation_bytes

# What a model that is too large for its share may take of the node. Ray and the system need some.
_MOST_OF_NODE = 0.8
_SMALL_MODEL = 2 * 2**30
"""In bytes of weights, which is up to about 3B parameters."""


class Sizer:
    def __init__(self, plan: Plan, estimator: Estimator | None, node_memory: int) -> None:
        self.plan, self.estimator, self.node_memory = plan, estimator, node_memory
        self._meter = Meter(plan, estimator)
        self._measured: dict[Shape, Plan] = {}

    def shape(self) -> Shape:
        """The configured context and slots, or those that `context: auto` gets on this node."""
        plan, config = self.plan, self.plan.config
        if config.context != "auto" or self.estimator is None:
            return Shape(plan.context, config.slots)
        fewest = 1 if config.slots_may_fall else config.slots
        limits = Limits(partial(self._over_share, cached=True), self._over_share, self._over_node)
        trained = plan.trained_context or DEFAULT_CONTEXT
        most = config.slots
        if (config.sleep_after_s or not config.min_replicas) and not plan.gpus:
            # Clearing the KV cache is most of a small model's wake, so it does not grow.
            tokens = most * DEFAULT_CONTEXT
            weights = self._whole(Shape(plan.context, most)).footprint.weights
            if config.slots_may_fall and plan.task == "generate" and weights < _SMALL_MODEL:
                trained = min(trained, tokens)
            if trained <= tokens:
                most = max(fewest, min(most, tokens // trained))
        return choose(trained, CONTEXTS[plan.task], range(fewest, most + 1), limits)

    def sized(self, shape: Shape) -> Plan:
        plan = self._within_node() if self.plan.config.total_context == 0 else self._whole(shape)
        if plan.config.nodes > 1:
            return plan  # Its layers are divided once the other nodes have said what is free.
        plan = self._with_cache_that_fits(self._meter.with_mapped(self._meter.offloaded(plan)))
        footprint, room = plan.footprint, sum(gpu.capacity(plan, device) for device in plan.gpus)
        if footprint.spilled:
            note = f"{human(footprint.spilled)} does not fit its GPU and runs on the CPU, slowly"
        elif sum(footprint.devices) > room:
            note = (
                f"`engine_args` puts {human(sum(footprint.devices))} on GPUs where it has "
                f"{human(room)}, so it may not start; without its placement it is fitted"
            )
        else:
            return plan
        return replace(plan, notes=(*plan.notes, note))

    def problem(self, plan: Plan) -> str | None:
        """Why a sized plan can't run on this node."""
        footprint = plan.footprint
        if (needed := on_this_node(plan)) > self.node_memory:
            parts = {
                "weights": footprint.weights,
                f"KV cache for {plan.config.kv_tokens(plan.context):,} tokens": footprint.kv_cache,
                "checkpoints": footprint.checkpoints,
                "prompt cache": footprint.prompt_cache,
                "compute": footprint.compute,
            }
            figures = ", ".join(f"{name} {human(size)}" for name, size in parts.items() if size)
            return (
                f"{plan.weights.name} takes {human(footprint.total)} ({figures}). It needs "
                f"{human(needed)} of the node's memory, which is {human(self.node_memory)}"
            )
        room = sum(gpu.capacity(plan, device) for device in plan.gpus)
        if footprint.spilled and room < footprint.weights / max(1, plan.layers):
            return (
                f"gpus: {plan.config.gpus:g} leaves {human(room)} of "
                f"{', '.join(d.description or d.name for d in plan.gpus)}, too little for a layer "
                f"of {plan.weights.name}, whose weights take {human(footprint.weights)}"
            )
        return None

    def overflow(self, context: int, slots: int) -> int:
        """The bytes that must go for the model to run on this node, and wholly on its GPUs."""
        return self._over(self._whole(Shape(context, slots)), self.node_memory)

    def _with_cache_that_fits(self, plan: Plan) -> Plan:
        """A prompt cache that nobody asked for must not keep a model from starting."""
        excess, cache = on_this_node(plan) - self.node_memory, plan.footprint.prompt_cache
        if "prompt_cache" in plan.config.model_fields_set or not 0 < excess <= cache:
            return plan
        size = (cache - excess) // 2**20 * 2**20
        note = f"the node's memory leaves only {human(size)} for the prompt cache"
        return replace(_with_cache(plan, size), notes=(*plan.notes, note))

    def _whole(self, shape: Shape) -> Plan:
        """The plan with this shape, and every layer on its GPUs."""
        if shape not in self._measured:
            plan = _configured(replace(self.plan, context=shape.context), slots=shape.slots)
            self._measured[shape] = self._meter.measured(plan)
        return self._measured[shape]

    def _within_node(self) -> Plan:
        """For `total_context: 0`, where the engine would take the trained length regardless."""

        def pooled(tokens: int) -> Plan:
            return self._meter.measured(_configured(self.plan, total_context=tokens))

        def excess(tokens: int, _: int) -> int:
            return self._over(pooled(tokens), int(self.node_memory * _MOST_OF_NODE))

        trained = self.plan.trained_context or DEFAULT_CONTEXT
        least = min(DEFAULT_CONTEXT, trained)
        tokens = trained if self.estimator is None else longest(excess, 1, least, trained) or least
        return pooled(0 if tokens == trained else tokens)

    def _over(self, plan: Plan, memory: int) -> int:
        """How far the plan is beyond this much of each node's memory, or beyond its fullest GPU."""
        nodes, footprint = plan.config.nodes, plan.footprint
        gpus = zip(footprint.devices, plan.gpus, strict=True)
        beyond = [size - nodes * gpu.capacity(plan, device) for size, device in gpus]
        return max([footprint.host - nodes * memory, *beyond])

    def _over_share(self, context: int, slots: int, *, cached: bool = False) -> int:
        plan = self._whole(Shape(context, slots))
        if cached and not plan.gpus:
            plan = with_larger_cache(plan, conversation_bytes(plan))
        return self._over(plan, self.node_memory // 2)

    def _over_node(self, context: int, slots: int) -> int:
        plan, memory = self._whole(Shape(context, slots)), int(self.node_memory * _MOST_OF_NODE)
        if plan.footprint.unified:
            return self._over(plan, memory)
        on_gpus = sum(gpu.capacity(plan, device) for device in plan.gpus)
        return plan.footprint.total - plan.config.nodes * (memory + on_gpus)


def on_this_node(plan: Plan) -> int:
    """The memory that a plan needs here. One that spans nodes fits its layers to what is free."""
    return plan.footprint.host if plan.config.nodes == 1 else plan.footprint.prompt_cache


def with_larger_cache(plan: Plan, room: int) -> Plan:
    """Grows a default prompt cache towards one whole conversation, by at most `room` bytes."""
    config = plan.config
    if "prompt_cache" in config.model_fields_set or plan.task != "generate" or config.nodes > 1:
        return plan
    more = max(0, min(conversation_bytes(plan) - config.prompt_cache, room))
    return _with_cache(plan, config.prompt_cache + more // 2**20 * 2**20)


def _with_cache(plan: Plan, size: int) -> Plan:
    footprint = replace(plan.footprint, prompt_cache=size)
    return replace(_configured(plan, prompt_cache=size), footprint=footprint)


def with_spare_memory(plan: Plan, free: int, node_memory: int) -> Plan:
    """The prompt cache fills the share of `auto` on a CPU. Others leave half for later replicas."""
    if plan.config.context == "auto" and not plan.gpus:
        return with_larger_cache(plan, min(free, node_memory // 2 - plan.footprint.host))
    return with_larger_cache(plan, free // 2)


def _configured(plan: Plan, **settings: int) -> Plan:
    return replace(plan, config=plan.config.model_copy(update=settings))
