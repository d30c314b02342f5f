"""`drover serve`"""

import contextlib
import json
import os
import shlex
import urllib.request
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from serve_app.cli import from_env
from serve_app.cli.one_model import Gpus, given_gpus, one_model
from serve_app.cli.output import results, warn
from serve_app.cli.runpod import ON_RUNPOD, run_worker
from serve_app.cli.server_record import announced
from serve_app.cli.session import Signals, serving
from serve_app.cli.watching import watch
from serve_app.compat.environment.setup import is_configured
from serve_app.config.file import ServeFile, load, of_kind
from serve_app.config.remembered import as_saved, recall, remember_given
from serve_app.config.variables import variable
from serve_app.errors import ConfigError


def serve(
    context: typer.Context,
    config: Annotated[Path | None, typer.Argument(help="A Serve YAML file.")] = None,
    model: Annotated[
        str | None, typer.Option(help="Serve this one source, with no config.")
    ] = None,
    gpus: Gpus = 0,
    host: Annotated[str | None, typer.Option(help="Listen here instead.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Use this port.")] = None,
    address: Annotated[str | None, typer.Option(help="Join this Ray cluster, or `auto`.")] = None,
    added: Annotated[
        bool,
        typer.Option(
            "--added", help="Serve the models added before, and ignore MODEL_NAME and its like."
        ),
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print Ray's logs too.")] = False,
) -> None:
    """Serve in the foreground. SIGHUP reloads the config.

    It serves a config, one model, what the environment describes, or else the models added before.
    """
    if config and (model or gpus):
        raise ConfigError("give a config or --model, not both; --gpus goes with --model")
    described = not (config or model or added) and is_configured(os.environ)
    if gpus and not model:
        here = "; here -ngl and --device choose the GPUs" if described else ""
        raise ConfigError(f"--gpus goes with --model{here}")
    if address and not (config or model):
        raise ConfigError(
            "a cluster that is joined would not get this environment's keys; save "
            "`drover check --from-env` as a config, and serve that with --address"
            if described
            else "--address goes with a config or --model"
        )
    if described and os.environ.get(ON_RUNPOD):
        run_worker(logs=verbose)
        return

    remembered = not (config or described or address)
    signals = Signals(reloads=True)
    with contextlib.suppress(KeyboardInterrupt), announced() as announcement:
        signals.install()
        if config:
            file = load(config)
        elif described:
            file = from_env.load_setup().file
            from_env.require_access(from_env.with_address(file, host, port))
        elif model:
            file = one_model(model, given_gpus(context, gpus), alone=address is None)
        if remembered:
            given = of_kind("model", file.apps)[0] if model else None
            file = recall(given)
        file = from_env.with_address(file, host, port)
        if address is None:
            from_env.export_store_variables(file)
        with serving(
            file,
            address,
            logs=verbose,
            remembered=remembered,
            signals=signals,
            announcement=announcement,
        ) as launch:
            if remembered and model:
                _remember_given(file)
            _announce(file, launch.url)
            reread = partial(load, config) if config else as_saved if remembered else None
            watch(launch, announcement, signals, reread)


def _remember_given(file: ServeFile) -> None:
    try:
        remember_given(file.apps)
    except ConfigError as error:
        warn(f"this model is not remembered: {error}")


def _announce(file: ServeFile, url: str) -> None:
    from serve_app.cluster.state import discovery

    results.print(f"\nDrover is serving {', '.join(file.models) or 'no model yet'} at {url}/v1\n")
    cluster = discovery.read_state(30)
    tasks = {n: m.facts.task if m.facts else m.config.task for n, m in cluster.models.items()}
    name = min(file.models, key=lambda n: tasks.get(n) not in ("generate", None), default=None)
    if name is None:
        results.print("  Add one with `drover add SOURCE`, or add it and chat with `drover run`.\n")
        return
    examples: dict[str | None, tuple[str, dict[str, Any]]] = {
        "embed": ("embeddings", {"input": "Hello"}),
        "rerank": ("rerank", {"query": "Hello", "documents": ["Hi", "Bye"]}),
    }
    chat = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    route, body = examples.get(tasks.get(name), ("chat/completions", chat))
    key = ""
    if variable("DROVER_API_KEYS"):
        key = ' -H "Authorization: Bearer ${DROVER_API_KEYS%%,*}"'
    elif any(ingress.api_keys_file for ingress in file.ingresses.values()):
        key = ' -H "Authorization: Bearer $DROVER_API_KEY"'
    if urllib.request.getproxies_environment().keys() - {"no"}:
        key += " --noproxy '*'"
    data = shlex.quote(json.dumps({"model": name} | body))
    results.print(f"  curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d {data}\n")
