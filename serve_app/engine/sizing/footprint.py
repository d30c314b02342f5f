"""A replica's whole memory: the engine's figures, and what llama-fit-params leaves out."""

import logging
from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace

from serve_app.engine.options import gpu, speculation
from serve_app.engine.options.arguments import granted_gpus, value_of
from serve_app.engine.options.plan import Footprint, Plan
from serve_app.engine.options.user_settings import UserSettings
from serve_app.engine.sizing import caches, companions
from serve_app.engine.sizing.companions import Rows, size_of
from serve_app.engine.sizing.estimate import HOST, Estimator, Usage, fit_target
from serve_app.errors import EngineError

logger = logging.getLogger("drover.engine")

_PROGRAM = 128 * 2**20
_CHECKPOINT_BYTES = 2**30
_FEWEST_CHECKPOINTS, _MOST_CHECKPOINTS = 2, 8
_FIT_TRIES = 3
# Longer than any sliding window.
_LONG = 16384


class Meter:
    """Measures one model at any context and number of slots."""

    def __init__(self, plan: Plan, estimator: Estimator | None) -> None:
        """With no estimator, only the files are counted."""
        self._estimator = estimator
        self._unified = any(device.name.startswith(("MTL", "Metal")) for device in plan.gpus)
        # Another build may not see these GPUs, and no build sees the other nodes.
        own = estimator is not None and estimator.build == plan.binary
        self._sees_gpus = own and plan.config.nodes == 1
        self._checkpoint = self._checkpoint_size(plan) if plan.task == "generate" else 0

    def measured(self, plan: Plan) -> Plan:
        """The plan with its footprint, and with fewer checkpoints where they are large."""
        config, generates = plan.config, plan.task == "generate"
        rows = list(self._rows(plan))
        weights, kv_cache, compute = map(sum, zip(*(usage for _, usage in rows), strict=True))
        each = min(self._checkpoint, kv_cache // config.slots)
        count = _checkpoint_count(plan, each)
        footprint = Footprint(
            weights=weights,
            kv_cache=kv_cache,
            compute=compute + _PROGRAM,
            checkpoints=each * count * config.slots,
            prompt_cache=config.prompt_cache if generates else 0,
            devices=tuple(sum(sum(u) for name, u in rows if name == d.name) for d in plan.gpus),
            unified=self._unified,
        )
        return replace(plan, footprint=footprint, checkpoints=count)

    def offloaded(self, whole: Plan) -> Plan:
        """A measured plan, with as much moved to the CPU as its GPUs can't hold."""
        room = [gpu.capacity(whole, device) for device in whole.gpus]
        wanted = whole.footprint.devices
        # With no figures the KV cache is unknown, so the server must find out what fits.
        unsure = room and not self._estimator and "--fit-target" in whole.binary.flags
        if gpu.placed_by_hand(whole) or (all(map(int.__le__, wanted, room)) and not unsure):
            return whole
        plan = self._fitted(whole, room) or _fitted_by_server(whole, room)
        spilled = max(0, sum(wanted) - sum(plan.footprint.devices))
        return replace(plan, footprint=replace(plan.footprint, spilled=spilled))

    def with_mapped(self, plan: Plan) -> Plan:
        """The plan with the weights that its replicas on one node share."""
        if not self._estimator or (plan.gpus and not self._sees_gpus):
            return plan
        mapped = self._estimator.mapped(plan if self._sees_gpus else _on_cpu(plan))
        return replace(plan, footprint=replace(plan.footprint, mapped=mapped))

    def _fitted(self, whole: Plan, room: list[int]) -> Plan | None:
        """The engine fits to what is free, so this asks again if another process changes that."""
        if not self._estimator or not self._sees_gpus:
            return None
        try:
            # The engine fits only what it can build, so the rest is held back from it.
            built = self._estimator.usage(whole)
            wanted = zip(whole.footprint.devices, whole.gpus, strict=True)
            taken = [max(0, size - sum(built.get(device.name, ()))) for size, device in wanted]
            for _ in range(_FIT_TRIES):
                free = [device.free_bytes for device in granted_gpus(whole)]
                margins = [max(0, f - r) + t for f, r, t in zip(free, room, taken, strict=True)]
                plan = self.measured(
                    replace(whole, offload=self._estimator.offload(whole, margins))
                )
                after = [device.free_bytes for device in granted_gpus(whole)]
                steady = sum(free) - sum(after) < gpu.OVERHEAD
                if steady and all(map(int.__le__, plan.footprint.devices, room)):
                    return plan
        except EngineError as error:
            # The engine fits nothing beside flags such as --cpu-moe and --override-tensor.
            with suppress(EngineError):
                return self._by_layers(whole, room)
            logger.warning("%s: its layers are placed as it starts: %s", whole.name, error)
        return None

    def _by_layers(self, whole: Plan, room: list[int]) -> Plan:
        """The most layers that fit, where the server would give up too and load them all."""
        free = [device.free_bytes for device in whole.gpus]
        # Such flags are often tuned to fill a whole GPU, with no allowance left for the driver.
        if whole.config.gpus >= 1 and all(map(int.__le__, whole.footprint.devices, free)):
            return whole

        def with_layers(count: int) -> Plan:
            offload = (("--n-gpu-layers", str(count)), ("--fit", "off"))
            return self.measured(replace(whole, offload=offload))

        def too_many(count: int) -> bool:
            return any(map(int.__gt__, with_layers(count).footprint.devices, room))

        return with_layers(bisect_left(range(1, whole.layers + 1), True, key=too_many))

    def _rows(self, plan: Plan) -> Rows:
        """Every part of the replica that the engine allocates as it starts, with its device."""
        head = plan.head if self._estimator and speculation.uses_head(plan) else None
        # With a head, a recurrent model keeps a state to go back to for each drafted token.
        snapshots = UserSettings(plan).number("--spec-draft-n-max") if head else 0
        model = self._usage(plan, snapshots or 0)
        yield from model.items()
        yield from companions.files(plan)
        if head:
            yield from companions.head(plan, head, max(u.compute for u in model.values()))
        else:
            yield from self._draft_usage(plan).items()

    def _draft_usage(self, plan: Plan) -> dict[str, Usage]:
        if not plan.draft:
            return {}
        if self._estimator:
            with suppress(EngineError):  # A head of an unknown kind can't be built alone.
                return self._usage(speculation.draft_alone(plan, plan.draft))
        return _shared_out(plan, Usage(size_of([plan.draft])))

    def _usage(self, plan: Plan, snapshots: int = 0) -> dict[str, Usage]:
        if self._estimator is None:
            rows = {HOST: Usage(companions.own_bytes(plan))}
        else:
            seen = plan if self._sees_gpus else _on_cpu(plan)
            rows = caches.usage(self._estimator, seen, snapshots)
        return rows if self._sees_gpus else _shared_out(plan, rows[HOST])

    def _checkpoint_size(self, plan: Plan) -> int:
        """A checkpoint copies the windows and the state of a slot, and those of its draft.

        They are the part of its cache that does not grow with the context.
        """
        config = plan.config.model_copy(update={"slots": 1, "total_context": None})

        def cache(context: int) -> int:
            one = replace(plan, config=config, context=context)
            draft = {} if speculation.uses_head(one) else self._draft_usage(one)
            return sum(usage.kv_cache for usage in (*self._usage(one).values(), *draft.values()))

        return max(0, 2 * cache(_LONG) - cache(2 * _LONG))


def conversation_bytes(plan: Plan) -> int:
    """What the prompt cache needs for one full slot, its checkpoints and its tokens."""
    footprint, slots = plan.footprint, plan.config.slots
    # A unified `total_context` is a pool, and one conversation may fill it.
    pooled = plan.config.total_context is not None and UserSettings(plan).switch("--kv-unified")
    cache = footprint.kv_cache // (1 if pooled else slots)
    return (cache + footprint.checkpoints // slots) * 101 // 100 + 2**21


def _checkpoint_count(plan: Plan, size: int) -> int:
    asked = value_of(plan.config.engine_args, *plan.binary.flags.get("--ctx-checkpoints", ()))
    if asked and asked.isdigit():
        return int(asked)
    return max(_FEWEST_CHECKPOINTS, min(_MOST_CHECKPOINTS, _CHECKPOINT_BYTES // max(size, 1)))


def _fitted_by_server(plan: Plan, room: list[int]) -> Plan:
    wanted = plan.footprint.devices
    margins = [max(0, d.free_bytes - size) for d, size in zip(plan.gpus, room, strict=True)]
    offload = (("--fit", "on"), ("--fit-target", fit_target(margins)))
    layers = ("--n-gpu-layers", str(plan.layers * sum(room) // max(1, sum(wanted))))
    # A server that gives up loads every layer, which only a GPU of its own can bear.
    gives_up = gpu.places_tensors(plan) and plan.config.gpus < 1
    fits = "--fit-target" in plan.binary.flags and not gives_up
    return replace(
        plan,
        offload=offload if fits else (layers, ("--fit", "off")),
        footprint=replace(plan.footprint, devices=tuple(map(min, wanted, room))),
    )


def _on_cpu(plan: Plan) -> Plan:
    config = plan.config.model_copy(update={"gpus": 0, "engine_args": gpu.without_placement(plan)})
    return replace(plan, config=config, gpus=())


def _shared_out(plan: Plan, whole: Usage) -> dict[str, Usage]:
    """Divides figures that were not taken on the plan's GPUs between them, by their sizes."""
    total = sum(device.total_bytes for device in plan.gpus)
    return {HOST: Usage() if plan.gpus else whole} | {
        device.name: Usage(*(size * device.total_bytes // total for size in whole))
        for device in plan.gpus
    }
