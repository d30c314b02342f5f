"""The entry point: its commands, and how their errors end the process."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from serve_app.cli import (
    batch,
    bundle,
    check,
    connect,
    doctor,
    engine,
    plan,
    pull,
    runpod,
    search,
    serve,
    status,
    store,
)
from serve_app.cli.output import console
from serve_app.errors import ConfigError, DroverError

app = typer.Typer(
    help="llama.cpp as an autoscaling, OpenAI-compatible service on Ray Serve.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    serve.serve,
    check.check,
    plan.plan,
    pull.pull,
    doctor.doctor,
    status.status,
    connect.connect,
    batch.batch,
    bundle.bundle,
    search.search,
    runpod.runpod,
):
    app.command()(command)
app.add_typer(engine.app, name="engine")
app.add_typer(store.app, name="store")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"drover {version('drover')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app()
    except DroverError as error:
        console.print(f"error: {error}", style="red")
        sys.exit(2 if isinstance(error, ConfigError) else 1)
