"""`drover check`"""

from pathlib import Path
from typing import Annotated

import typer

from serve_app.cli.from_env import load_setup, require_access
from serve_app.cli.output import results, warn
from serve_app.cli.session import check_ingresses
from serve_app.compat.environment.printing import as_yaml
from serve_app.config.file import load
from serve_app.config.paths import redacted
from serve_app.errors import ConfigError


def check(
    config: Annotated[Path | None, typer.Argument(help="A Serve YAML file.")] = None,
    from_env: Annotated[
        bool, typer.Option("--from-env", help="Print the config that the environment describes.")
    ] = False,
) -> None:
    """Check a config without starting or downloading anything."""
    from serve_app.cli.review import review

    if from_env == (config is not None):
        raise ConfigError("give a config or --from-env, and not both")
    if config is None:
        _print_from_env()
        return
    file = load(config)
    for warning in review(file):
        warn(warning)
    try:
        check_ingresses(file, file.host)
    except ConfigError as error:
        # The keys may exist only where the config will run.
        warn(f"it would not start in this environment: {error}")
    results.print(f"{config} is valid: {file.host}:{file.port}")
    for name, model in file.models.items():
        slots = f"up to {model.slots}" if model.slots_may_fall else model.slots
        size = f"context {model.context or 'default'}, {slots} slots"
        if model.total_context is not None:
            size = f"total context {model.total_context or 'as trained'}, {model.slots} slots"
        results.print(
            f"  {name}: {redacted(model.source)} ({size}, {model.cpus:g} CPU, {model.gpus:g} GPU)"
        )


def _print_from_env() -> None:
    from serve_app.cli.review import review

    setup = load_setup()
    review(setup.file)
    try:
        require_access(setup.file)
    except ConfigError as error:
        warn(f"it would not start in this environment: {error}")
    print(as_yaml(setup), end="")
