"""`drover apply`"""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serve_app.api.access.keys import Keyring
from serve_app.cli.from_env import export_store_variables
from serve_app.cli.output import results, say, warn
from serve_app.cli.running import Address, connected, launcher
from serve_app.cli.session import check_ingresses, fetch_all
from serve_app.config.anchoring import with_absolute_paths
from serve_app.config.file import ServeFile, load

if TYPE_CHECKING:
    from serve_app.cluster.launcher.edits import Changes


def apply(
    config: Annotated[Path, typer.Argument(help="A Serve YAML file.")], address: Address = None
) -> None:
    """Make the running server's models and ingress those of a config. A bad one changes nothing."""
    file = load(config)
    with connected(address):
        from serve_app.cluster.launcher import edits

        here = edits.server().cpus is not None
        if here and (edits.remembers() or _runs_elsewhere(address)):
            file = with_absolute_paths(file)
        results.print(str(apply_checked(file, edits.replaced_by(file), here=here)))


def _runs_elsewhere(address: str | None) -> bool:
    record = launcher(address)
    return bool(record and (process := record.process()) and process.cwd() != str(Path.cwd()))


def apply_checked(
    file: ServeFile, replaces: Collection[str], *, here: bool, own_environment: bool = False
) -> "Changes":
    """Finds what faults it can before anything changes.

    `here` says that the server has no node but this machine. With `own_environment`, it also has
    this process's variables.
    """
    from serve_app.cli.review import review
    from serve_app.cluster.launcher import edits

    file = edits.completed(file)
    for warning in review(file):
        warn(warning)
    live = edits.live_config()["http_options"]
    if "http_options" in file.data and (file.host, file.port) != (live["host"], live["port"]):
        warn(f"the server stays at {live['host']}:{live['port']} until it is started again")
    if own_environment:
        check_ingresses(file, live["host"])
    elif here:
        for ingress in file.ingresses.values():
            Keyring(ingress)
    if here:
        export_store_variables(file)
        running = edits.server().models
        fetch_all(file, [n for n, model in file.models.items() if running.get(n) != model], say)
    return edits.apply_file(file, replaces, say)
