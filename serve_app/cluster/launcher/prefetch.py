"""Prepares models on every node that could run them, ahead of their replicas."""

from collections.abc import Callable, Mapping
from functools import partial

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from serve_app.cluster.state import discovery
from serve_app.cluster.state.serve_details import cause
from serve_app.cluster.state.views import Requirements, unplaceable
from serve_app.config.model import ModelConfig
from serve_app.engine.install.find import find_engine
from serve_app.engine.install.quantize import quantize
from serve_app.errors import DroverError, ModelError
from serve_app.store.prepare import prepare


def _prepare_here(config: ModelConfig, refresh: bool) -> str | DroverError:
    notes: list[str] = []
    try:
        engine = find_engine(gpu=config.gpus > 0)
        model = prepare(
            config, quantize=partial(quantize, engine), refresh=refresh, report=notes.append
        )
    except DroverError as error:
        return error
    model.release()
    if config.staging and not model.staged:
        return ModelError(
            f"it could not be staged in {config.staging.dir}: {'; '.join(notes[-1:])}"
        )
    return str(model.weights)


def prepare_on_nodes(
    models: Mapping[str, ModelConfig], *, refresh: bool, report: Callable[[str], None]
) -> None:
    """Tries every node, and then raises if any failed."""
    nodes, faults = discovery.nodes(), []
    task = ray.remote(_prepare_here)
    for name, config in models.items():
        need = Requirements.of(config)
        if reason := unplaceable(need, nodes):
            faults.append(f"{name}: {reason}")
        running = {
            task.options(
                num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
            ).remote(config, refresh): node
            for node in nodes
            if need.suits(node)
        }
        while running:
            done = ray.wait(list(running))[0][0]
            where = f"{name} on node {running.pop(done).id[:8]}"
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = ModelError(cause(str(error)))
            (faults.append if isinstance(outcome, DroverError) else report)(f"{where}: {outcome}")
    if faults:
        raise ModelError("\n".join(faults))
