"""From a model's config to the plan of an engine on this node."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from serve_app.config.model import ModelConfig
from serve_app.engine.build.binary import vector_warning
from serve_app.engine.hardware import resources
from serve_app.engine.hardware.pinning import claim_cpus, default_claims_folder
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.quantize import quantize
from serve_app.engine.multinode.group import check_group
from serve_app.engine.options.plan import Plan
from serve_app.store.fit import require_cache_fit, require_fit
from serve_app.store.prepare import Pins, PreparedModel, prepare

logger = logging.getLogger("drover.replica")
DEFAULT_CONTEXT = 4096


def context_for(config: ModelConfig, trained: int | None) -> int:
    return config.context or min(DEFAULT_CONTEXT, trained or DEFAULT_CONTEXT)


def check_fit(config: ModelConfig, model: PreparedModel) -> None:
    memory = {"prompt_cache": config.prompt_cache, "available": resources.total_memory()}
    if not config.gpus and config.nodes == 1:
        tokens = config.kv_tokens(context_for(config, model.header.trained_context))
        require_fit(model, tokens=tokens, **memory)
    elif model.header.task == "generate":
        require_cache_fit(**memory)  # The engine's plan fits the rest to the other memories.


def plan_engine(
    name: str,
    config: ModelConfig,
    *,
    node_cpus: float,
    pins: Pins,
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
    check_fit(config, model)

    grant = claim_cpus(config.cpus, node_cpus, default_claims_folder())
    cleanup.callback(grant.release)
    logger.info("llama.cpp %s with %d threads: %s", binary.build, grant.threads, grant.reason)
    header = model.header
    context = context_for(config, header.trained_context)
    return Plan(
        binary=binary,
        config=config,
        name=name,
        weights=model.weights,
        task=config.task or header.task,
        context=context,
        threads=grant.threads,
        cores=grant.cores,
        mmproj=model.mmproj,
        draft=model.draft,
        loras=model.loras,
        # Computing it reads every tensor, so it is done only where something is cached by it.
        content_id=model.content_id if config.kv_store or multinode else "",
        weights_bytes=model.size_bytes,
        kv_bytes=header.kv_bytes(config.kv_tokens(context)),
        layers=header.layers,
        uncased_wordpiece=header.uncased_wordpiece,
        tensors={t.name: t.size for file in model.content for t in file.tensors}
        if multinode
        else {},
    )
