"""`drover connect`"""

from typing import Annotated

import typer

from serve_app.api.status.document import ModelStatus, Status
from serve_app.cli.client_settings import CLIENTS, Target
from serve_app.cli.output import say, warn
from serve_app.cli.running import Address, Url, find_endpoint, over_http
from serve_app.errors import ConfigError, DroverError

_SPELLINGS = {"claude": "claude-code", "openwebui": "open-webui"}


def connect(
    client: Annotated[str, typer.Argument(help=f"One of {', '.join(CLIENTS)}.")],
    model: Annotated[
        str | None, typer.Option(help="Default: the generating model with the longest context.")
    ] = None,
    url: Url = None,
    address: Address = None,
) -> None:
    """Print the settings with which a client uses the running server."""
    name = _SPELLINGS.get(client.lower(), client.lower())
    if name not in CLIENTS:
        raise ConfigError(f"there are no settings for {client!r}; choose {', '.join(CLIENTS)}")
    endpoint = find_endpoint(url, address)
    status, base = over_http(endpoint), endpoint.url
    chosen, known = _choose(status, model), CLIENTS[name]
    if not chosen.context:
        raise DroverError(
            f"the context of {chosen.name} is settled when it first starts; send it a request, "
            "and run this again"
        )
    embedder = next((each.name for each in status.models if each.task == "embed"), None)
    say(known.instructions)
    print(known.settings(Target(base, chosen.name, chosen.context, embedder)))
    if chosen.context < known.least_context:
        warn(
            f"{chosen.name} has a context of {chosen.context:,} tokens, which is too small for "
            f"{name}; it needs about {known.least_context:,}. Raise `context` or set it to `auto`, "
            "and see what fits with `drover plan`"
        )


def _choose(status: Status, name: str | None) -> ModelStatus:
    models = [model for model in status.models if model.task in ("generate", None)]
    fitting = [model for model in models if not name or name in (model.name, *model.aliases)]
    if not fitting:
        known = ", ".join(model.name for model in models) or "none"
        raise ConfigError(
            f"no model{f' called {name}' * bool(name)} generates; those that do: {known}"
        )
    return max(fitting, key=lambda model: (model.task is not None, model.context or 0))
