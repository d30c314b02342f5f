"""`drover add`, `drover rm` and `drover list`"""

import contextlib
from typing import Annotated

import typer
import yaml

from serve_app.cli import endpoint_calls
from serve_app.cli.one_model import Gpus, given_gpus
from serve_app.cli.output import results, say, warn
from serve_app.cli.running import (
    Address,
    NotRunning,
    Url,
    connected,
    find_endpoint,
    launcher,
    over_http,
)
from serve_app.cli.status_table import aligned
from serve_app.cluster.planning.new_model import Server, cpus_with_room, new_model
from serve_app.config.file import model_app, parse_apps
from serve_app.config.remembered import editing, recall
from serve_app.errors import ConfigError, DroverError

_NOT_KEPT = "This lasts until the server stops or reloads. `drover list --yaml` prints it to keep."


def model_names(incomplete: str) -> list[str]:
    """For the shell's completion, which must not wait for Ray."""
    with contextlib.suppress(DroverError):
        record = launcher(None, strict=False)
        if record and record.url:
            listed = endpoint_calls.get(record.endpoint, "/v1/models")
            names = [model["id"] for model in listed["data"]]
        else:
            names = list(recall().models)
        return [name for name in names if name.startswith(incomplete)]
    return []


def add(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="A Hub repository, a GGUF file or a URL.")],
    name: Annotated[
        str | None, typer.Option(help="What clients call it. Default: from the source.")
    ] = None,
    gpus: Gpus = 0,
    address: Address = None,
) -> None:
    """Fetch a model and add it to the server. It starts with its first request. Prints its name."""
    print(add_source(source, name, given_gpus(context, gpus), address))


def add_source(source: str, name: str | None, gpus: float | None, address: str | None) -> str:
    """The model's name. Unless another is asked for, a model with this source is used as it is."""
    if name is not None:
        parse_apps("--name", [model_app(name, {"source": source})])
    try:
        with connected(address):
            from serve_app.cluster.launcher import edits

            if found := _same(server := edits.server(), source, name):
                return found
            name, args = new_model(source, server, say, name=name, gpus=gpus)
            edits.add_model(name, args, say)
            if not edits.remembers():
                say(_NOT_KEPT)
        return name
    except NotRunning:
        if address:
            raise
    if found := _same(server := Server(recall().models, cpus_with_room()), source, name):
        return found
    name, args = new_model(source, server, say, name=name, gpus=gpus)
    with editing() as apps:
        apps.append(model_app(name, args))
    return name


def _same(server: Server, source: str, name: str | None) -> str | None:
    own = Server({name: server.models[name]}) if name in server.models and name else server
    found = own.find(source)
    return found if name in (None, found) else None


def rm(
    name: Annotated[str, typer.Argument(help="Its name or an alias.", autocompletion=model_names)],
    address: Address = None,
) -> None:
    """Remove a model from the server. Its running requests finish, and its files stay."""
    try:
        with connected(address):
            from serve_app.cluster.launcher import edits

            edits.remove_model(name := _known(edits.server(), name))
            if not edits.remembers():
                say(_NOT_KEPT)
    except NotRunning:
        if address:
            raise
        name = _known(Server(recall().models), name)
        with editing() as apps:
            apps[:] = [app for app in apps if app["name"] != name]
    results.print(f"Removed {name}.")


def _known(server: Server, name: str) -> str:
    if not (found := server.find(name)):
        known = ", ".join(server.models) or "none"
        raise ConfigError(f"there is no model called {name}; the models are: {known}")
    return found


def list_models(
    as_yaml: Annotated[
        bool, typer.Option("--yaml", help="Print the whole config, as `serve deploy` takes it.")
    ] = False,
    url: Url = None,
    address: Address = None,
) -> None:
    """Show the server's models. While it is stopped, those that it will start with."""
    if as_yaml and url:
        raise ConfigError("only Ray has the config, so --yaml goes without --url")
    try:
        if as_yaml:
            with connected(address):
                from serve_app.cluster.launcher import edits

                config = edits.live_config()
        else:
            listed = over_http(find_endpoint(url, address)).models
            rows = [_row(m.name, m.state, m.task, m.context, m.aliases) for m in listed]
    except NotRunning as error:
        if address or not (file := recall()).models:
            raise
        warn(f"{error}; these are the models that `drover serve` would start with")
        config = file.data
        rows = [_row(n, "stopped", m.task, m.context, m.aliases) for n, m in file.models.items()]
    if as_yaml:
        print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")
    else:
        results.print(aligned(["NAME", "STATE", "TASK", "CONTEXT", "ALSO"], rows) or "No models.")


def _row(
    name: str, state: str, task: object, context: object, aliases: tuple[str, ...]
) -> list[str]:
    return [name, state, str(task or "-"), str(context or "-"), ", ".join(aliases)]
