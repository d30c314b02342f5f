"""The config for one source and no YAML: this machine's cores, GPUs and memory decide it."""

from typing import Annotated

import typer

from serve_app.cli.output import say
from serve_app.cluster.planning.new_model import gpus_needed, plain_args
from serve_app.compat.environment.model import name_for
from serve_app.config.file import ServeFile, from_apps
from serve_app.engine.hardware import resources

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
    args = plain_args(source)
    name = name_for(args["source"])
    if alone:
        # One engine on every core is faster than several on a share each.
        args |= {"cpus": resources.performance_cores(), "autoscaling": {"max_replicas": 1}}
        gpus = gpus_needed(name, args, say) if gpus is None else gpus
    args["gpus"] = gpus or 0
    return from_apps("--model", "127.0.0.1", 8000, {name: args}, {"default_model": name})
