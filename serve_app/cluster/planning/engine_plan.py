"""From a model's config to the plan of an engine on this node."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain

from serve_app.config.model import DEFAULT_CONTEXT, ModelConfig
from serve_app.engine.build.binary import Binary, vector_warning
from serve_app.engine.hardware import resources
from serve_app.engine.hardware.pinning import CLAIMS_FOLDER, claim_cpus
from serve_app.engine.install.estimator import estimator
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.quantize import quantize
from serve_app.engine.multinode.group import check_group
from serve_app.engine.options.arguments import granted_gpus
from serve_app.engine.options.machine_settings import machine_settings
from serve_app.engine.options.plan import Head, Plan
from serve_app.engine.options.speculation import unused_draft
from serve_app.engine.options.user_settings import UserSettings
from serve_app.engine.process.diagnosis import UNKNOWN_MODEL, explain
from serve_app.engine.sizing.advice import advice
from serve_app.engine.sizing.context import Shape
from serve_app.engine.sizing.estimate import Estimator
from serve_app.engine.sizing.sizer import Sizer, on_this_node
from serve_app.errors import ConfigError, DoesNotFit, EngineError
from serve_app.store.prepare import PreparedModel, prepare
from serve_app.store.request import Pins

logger = logging.getLogger("drover.replica")
_SHAPE = "context"


def plan_engine(
    name: str,
    config: ModelConfig,
    *,
    node_cpus: float,
    pins: Pins | None,
    report: Callable[[str], None],
    cleanup: ExitStack,
) -> Plan:
    """Blocks, perhaps for a long download. The files and cores are kept until `cleanup` closes."""
    binary = find_engine(gpu=config.gpus > 0, report=report)
    if multinode := config.nodes > 1:
        check_group(binary, config)
    if not config.gpus and (warning := vector_warning(binary)):
        logger.warning(warning)
    model = prepare(config, quantize=partial(quantize, binary), pins=pins, report=report)
    cleanup.callback(model.release)
    plan = sized(sizer_for(unsized(name, config, binary, model), report), pins)
    for note in plan.notes:
        logger.warning("%s: %s", name, note)

    grant = claim_cpus(config.cpus, node_cpus, CLAIMS_FOLDER, several=not config.single)
    cleanup.callback(grant.release)
    logger.info("llama.cpp %s with %d threads: %s", binary.build, grant.threads, grant.reason)
    return replace(
        plan,
        threads=grant.threads,
        cores=grant.cores,
        content_id=model.content_id,
        tensors={t.name: t.size for file in model.content for t in file.tensors}
        if multinode
        else {},
    )


def unsized(name: str, config: ModelConfig, binary: Binary, model: PreparedModel) -> Plan:
    """What the files and this node's GPUs decide, before any memory is counted."""
    header = model.header
    default = min(DEFAULT_CONTEXT, header.trained_context or DEFAULT_CONTEXT)
    own = header.drafting
    if own.head and not own.whole:
        raise ConfigError(
            f"{model.weights.name} is a head for speculative decoding, which can't run alone; "
            "set `source` to its model, and `draft` to this file"
        )
    drafting = model.draft_header.drafting.for_model(own) if model.draft_header else own
    plan = Plan(
        binary=binary,
        config=config,
        name=name,
        weights=model.weights,
        task=config.task or header.task,
        context=config.fixed_context or default,
        threads=1,
        mmproj=model.mmproj,
        draft=model.draft,
        draft_type=drafting.spec_type if model.draft else None,
        draft_detectable=drafting.detectable,
        head=Head(*drafting.head) if drafting.head else None,
        loras=model.loras,
        weights_bytes=model.size_bytes,
        trained_context=header.trained_context,
        layers=header.layers,
        architecture=header.architecture,
        quantisation=header.quantisation,
        uncased_wordpiece=header.uncased_wordpiece,
    )
    plan = replace(plan, gpus=tuple(granted_gpus(plan)))
    notes = (*model.notes, *machine_settings(plan, os.environ), *_quiet(plan), *unused_draft(plan))
    return replace(plan, notes=notes)


def _quiet(plan: Plan) -> tuple[str, ...]:
    user = UserSettings(plan)
    if plan.task == "generate" and (user.value("-lv") in ("0", "1") or user.given("--log-disable")):
        return ("its engine logs no warnings, so prompts that its cache drops are not counted",)
    return ()


def sizer_for(plan: Plan, report: Callable[[str], None], *, remember: bool = True) -> Sizer:
    """Where the engine gives no figures, only the files are counted, and the plan says so."""
    memory = resources.total_memory()
    why = "this build has no llama-fit-params; `drover engine upgrade` installs one that has"
    if build := estimator(plan.binary, report):
        asked = Estimator(build, remember)
        try:
            sizer = Sizer(plan, asked, memory)
            sizer.overflow(plan.context, plan.config.slots)
            return sizer
        except EngineError as error:
            causes = map(explain, chain([error.message], asked.failures(plan)))
            why = next(filter(None, causes), error.message.partition("\n")[0])
            if why == UNKNOWN_MODEL and build == plan.binary:
                raise ConfigError(f"{plan.weights.name}: {why}") from None
            # If anything else is at fault, the engine's own start explains that best.
    note = f"its memory is estimated from its files alone: {why}"
    return Sizer(replace(plan, notes=(*plan.notes, note)), None, memory)


def sized(sizer: Sizer, pins: Pins | None = None) -> Plan:
    """Raises if it can't run here. With `context: auto`, the first replica decides for all."""
    shared = pins if sizer.plan.config.context == "auto" else None
    agreed = shared.get(_SHAPE) if shared is not None else None
    context, slots, basis = agreed.split() if agreed else (*sizer.shape(), "")
    shape = Shape(int(context), int(slots))
    plan = sizer.sized(shape)
    if basis == "guessed" and sizer.estimator:
        note = "its first replica had no figures for `context: auto`; redeploy it to size it again"
        plan = replace(plan, notes=(*plan.notes, note))
    if problem := sizer.problem(plan):
        raise DoesNotFit(f"{problem}. {advice(sizer, plan)}", on_this_node(plan))
    ours = f"{shape.context} {shape.slots} {'measured' if sizer.estimator else 'guessed'}"
    if shared is not None and not agreed and shared.claim(_SHAPE, ours) != ours:
        return sized(sizer, pins)
    return plan
