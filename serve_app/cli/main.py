"""The entry point: its commands, and how their errors end the process."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from serve_app.cli import (
    apply,
    batch,
    bundle,
    check,
    connect,
    doctor,
    engine,
    keys,
    logs,
    models,
    plan,
    pull,
    run,
    runpod,
    search,
    serve,
    status,
    stop,
    store,
    usage,
)
from serve_app.cli.output import console
from serve_app.config.temp_folder import is_no_space
from serve_app.errors import ConfigError, DroverError

app = typer.Typer(
    help="llama.cpp as an autoscaling, OpenAI-compatible service on Ray Serve.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "serve": serve.serve,
    "add": models.add,
    "rm": models.rm,
    "apply": apply.apply,
    "list": models.list_models,
    "status": status.status,
    "logs": logs.logs,
    "usage": usage.usage,
    "stop": stop.stop,
    "connect": connect.connect,
    "check": check.check,
    "plan": plan.plan,
    "pull": pull.pull,
    "doctor": doctor.doctor,
    "batch": batch.batch,
    "bundle": bundle.bundle,
    "search": search.search,
    "runpod": runpod.runpod,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)
app.add_typer(keys.app, name="keys")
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
    except OSError as error:
        if not is_no_space(error):
            raise
        disk = f"the disk that holds {error.filename}" if error.filename else "a disk"
        console.print(f"error: {disk} is full; free some space there", style="red")
        sys.exit(1)


if __name__ == "__main__":
    main()
