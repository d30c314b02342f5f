"""`drover pull`"""

from pathlib import Path
from typing import Annotated

import typer

from serve_app.cli.from_env import export_store_variables
from serve_app.cli.output import say, warn
from serve_app.cluster.planning.fetch import fetch
from serve_app.config.file import load
from serve_app.config.model import ModelConfig
from serve_app.config.paths import redacted
from serve_app.errors import ConfigError
from serve_app.store.gguf_file import MAGIC
from serve_app.store.source import is_gguf

_LARGEST_CONFIG = 2**20


def pull(
    target: Annotated[str, typer.Argument(metavar="SOURCE|CONFIG")],
    revision: Annotated[str | None, typer.Option(help="The Hub branch, tag or commit.")] = None,
    refresh: Annotated[
        bool, typer.Option(help="Look for a newer version of what is cached.")
    ] = True,
    stage: Annotated[
        bool, typer.Option("--stage", help="Then prepare it on every node of a running cluster.")
    ] = False,
    address: Annotated[str, typer.Option(help="The Ray cluster for --stage.")] = "auto",
) -> None:
    """Fetch a model, or all of a config's, and the engine. Prints each local path."""
    if is_config(target):
        if revision:
            raise ConfigError("--revision goes with a source; in a config, set `revision`")
        file = load(Path(target))
        if not file.models:
            raise ConfigError(f"{target} has no models, so there is nothing to pull")
        export_store_variables(file)
        models = file.models
    else:
        # The name is printed for each node, and a URL may hold credentials.
        models = {redacted(target): ModelConfig.parse({"source": target, "revision": revision})}

    paths = []
    for name, model in models.items():
        # This machine need not be a node, so staging is left to the nodes.
        unstaged = model.model_copy(update={"staging": None})
        prepared = fetch(unstaged, say, refresh=refresh, runs_here=False)
        paths.append(prepared.weights)
        prepared.release()
        for note in prepared.notes:
            warn(f"{name}: {note}")
    if stage:
        from serve_app.cluster.launcher import deploy
        from serve_app.cluster.launcher.prefetch import prepare_on_nodes

        deploy.connect(address)
        prepare_on_nodes(models, refresh=refresh, report=say)
    for path in paths:
        print(path)


def is_config(target: str) -> bool:
    path = Path(target)
    try:
        # Weights in another format, or a damaged .gguf, get better advice as a source.
        if path.is_file() and path.stat().st_size <= _LARGEST_CONFIG and not is_gguf(target):
            return not path.read_bytes().startswith(MAGIC)
    except OSError:
        pass
    return target.lower().endswith((".yaml", ".yml"))
