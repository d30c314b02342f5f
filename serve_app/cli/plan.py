"""`drover plan`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from serve_app.cli.from_env import export_store_variables
from serve_app.cli.one_model import Gpus, given_gpus, one_model
from serve_app.cli.output import results, say, warn
from serve_app.cli.pull import is_config
from serve_app.cli.sizing import crowded, summary
from serve_app.cluster.planning.fetch import previewed
from serve_app.cluster.scaling import memory
from serve_app.config.file import load
from serve_app.config.model import ModelConfig
from serve_app.config.units import human
from serve_app.engine.hardware import resources
from serve_app.engine.install.gpus import usable_gpus
from serve_app.engine.options.plan import Plan
from serve_app.engine.sizing.advice import advice
from serve_app.engine.sizing.companions import missing_adapters
from serve_app.errors import ConfigError, DroverError
from serve_app.store.preview import other_quants


def plan(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="CONFIG|SOURCE")],
    gpus: Gpus = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, in bytes.")] = False,
) -> None:
    """Show what each model would get and take on this machine. Downloads no weights."""
    if not is_config(target):
        file = one_model(target, given_gpus(context, gpus))
    elif given_gpus(context, gpus) is not None:
        raise ConfigError("--gpus goes with a source; in a config, set `gpus`")
    else:
        from serve_app.cli.review import review

        review(file := load(Path(target)))
        export_store_variables(file)
    models, fitting = {}, []
    for name, config in file.models.items():
        try:
            least, grown, figures = _sized(name, config)
        except DroverError as error:
            raise type(error)(f"{file.at(name, 'args', 'source')}: {error}") from None
        models[name] = figures
        fitting += [least] if figures["fits"] else []
        if not as_json:
            _print(grown, figures)
    if as_json:
        print(json.dumps({"models": models}, indent=2))
    if problem := crowded(fitting):
        warn(problem)
    if len(fitting) < len(models):
        raise typer.Exit(1)


def _sized(name: str, config: ModelConfig) -> tuple[Plan, Plan, dict[str, Any]]:
    """The plan, the same with the prompt cache of a lone replica, and the figures of that."""
    cpus = max(1, resources.usable_cpus())
    gpus = len(usable_gpus(report=say, warn=warn)) if config.gpus else 0
    runnable = config.model_copy(update={"gpus": 0}) if config.gpus > gpus else config
    with previewed(name, runnable, say) as sizer:
        least = sizer.sized(sizer.shape())
        problem = sizer.problem(least)
        if config.nodes > 1 and (over := sizer.overflow(least.context, least.config.slots)) > 0:
            problem = f"it is {human(over)} too large for {config.nodes} nodes like this one"
        too_large = problem or least.footprint.spilled
        remedy = advice(sizer, least, other_quants(config)) if too_large else None
    if config.gpus > gpus:
        problem = f"it asks for gpus: {config.gpus:g} of this machine's {gpus}; sized for the CPU"
    elif missing := missing_adapters(least):
        problem = f"`engine_args` names {missing[0]}, which can't be read here"
    elif config.cpus > cpus:
        problem = f"it asks for cpus: {config.cpus:g} of this machine's {cpus:g}"
    grown, _ = memory.settled(least, [])
    return least, grown, _figures(grown, config, problem, remedy)


def _figures(
    plan: Plan, config: ModelConfig, problem: str | None, remedy: str | None
) -> dict[str, Any]:
    footprint = plan.footprint
    return {
        "context": plan.context,
        "slots": plan.config.slots,
        "cpus": config.cpus,
        "gpus": config.gpus,
        "fits": problem is None,
        "memory": {
            "weights": footprint.weights,
            "kv_cache": footprint.kv_cache,
            "compute": footprint.compute + footprint.checkpoints,
            "prompt_cache": footprint.prompt_cache,
        },
        "placement": {
            "host": footprint.host,
            "gpu": sum(footprint.devices),
            "spilled": footprint.spilled,
        },
        "problem": problem,
        "advice": remedy,
        "notes": list(plan.notes),
    }


def _print(plan: Plan, figures: dict[str, Any]) -> None:
    verdict = "fits" if figures["fits"] else "does not fit"
    results.print(f"{plan.name} {verdict}: {summary(plan)}")
    results.print(f"  {'CPUs, GPUs':<14}{figures['cpus']:g}, {figures['gpus']:g}")
    labels = ("weights", "KV cache", "compute", "prompt cache")
    for label, size in zip(labels, figures["memory"].values(), strict=True):
        results.print(f"  {label:<14}{human(size)}")
    for line in filter(None, (*plan.notes, figures["problem"], figures["advice"])):
        results.print(f"  {line}")
