"""The config for one source and no YAML: this machine's cores, GPUs and memory decide it."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from serve_app.cli.output import say, warn
from serve_app.cli.sizing import previewed
from serve_app.compat.environment.model import name_for
from serve_app.config.file import ServeFile, from_apps
from serve_app.config.model import ModelConfig
from serve_app.config.paths import absolute
from serve_app.engine.hardware import resources
from serve_app.engine.install.gpus import usable_gpus
from serve_app.engine.sizing.context import CONTEXTS
from serve_app.store.source import LocalSource, OllamaSource, parse_source, redacted

Gpus = Annotated[
    float,
    typer.Option(
        help="GPUs for one source. Unless given, as many of this machine's as it needs; 0 forces "
        "the CPU.",
        show_default=False,
    ),
]


def given_gpus(context: typer.Context, gpus: float) -> float | None:
    source = context.get_parameter_source("gpus")
    return None if source and source.name == "DEFAULT" else gpus


def one_model(source: str, gpus: float | None, *, alone: bool = True) -> ServeFile:
    """`alone` is false on a cluster that is joined, whose nodes may be unlike this machine."""
    parsed = parse_source(source)
    if isinstance(parsed, LocalSource) and absolute(parsed.path).exists():
        source = str(replace(parsed, path=str(absolute(parsed.path))))
    name = name_for(source)
    args: dict[str, Any] = {"source": source, "context": "auto", "aliases": [redacted(source)]}
    if isinstance(parsed, OllamaSource):
        # The name that its clients already send. `NAME:latest` reaches `NAME` anyway.
        args["aliases"].insert(0, parsed.name.removesuffix(":latest"))
    if alone:
        # One engine on every core is faster than several on a share each.
        args |= {"cpus": resources.performance_cores(), "autoscaling": {"max_replicas": 1}}
        gpus = _gpus_needed(name, args) if gpus is None else gpus
    args["gpus"] = gpus or 0
    return from_apps("--model", "127.0.0.1", 8000, {name: args}, {"default_model": name})


def cpus_with_room() -> int:
    """What Ray should count, so that a second model can start beside one that has every core."""
    return max(int(resources.usable_cpus()), resources.performance_cores() + 1)


def _gpus_needed(name: str, args: dict[str, Any]) -> int:
    """The fewest that hold the model. More would make it no faster, and leave none for others."""
    present = len(usable_gpus(report=say, warn=warn))
    for count in range(1, present):
        with previewed(name, ModelConfig.parse(args | {"gpus": count})) as sizer:
            plan = sizer.sized(sizer.shape())
        wanted = CONTEXTS[plan.task].enough
        if not plan.footprint.spilled and plan.context >= min(wanted, plan.trained_context or 0):
            return count
    return present
