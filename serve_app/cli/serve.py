"""`drover serve`"""

import contextlib
import json
import os
import shlex
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from serve_app.cli import from_env
from serve_app.cli.one_model import Gpus, cpus_with_room, given_gpus, one_model
from serve_app.cli.output import results, say, warn
from serve_app.cli.runpod import ON_RUNPOD, run_worker
from serve_app.cli.session import serving
from serve_app.compat.environment.setup import is_configured
from serve_app.config.file import ServeFile, load
from serve_app.config.variables import variable
from serve_app.errors import ConfigError, DroverError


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
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print Ray's logs too.")] = False,
) -> None:
    """Serve a config, one model, or what the environment describes."""
    if config and (model or gpus):
        raise ConfigError("give a config or --model, not both; --gpus goes with --model")
    if config:
        file = load(config)
    elif model:
        file = one_model(model, given_gpus(context, gpus), alone=address is None)
    elif not is_configured(os.environ):
        raise ConfigError(
            "give a config, or --model SOURCE, or set LLAMA_SERVER_CMD_ARGS, LLAMA_CACHED_MODEL or "
            "MODEL_NAME in the environment"
        )
    elif gpus:
        raise ConfigError("--gpus goes with --model; here -ngl and --device choose the GPUs")
    elif address:
        raise ConfigError(
            "a cluster that is joined would not get this environment's keys; save "
            "`drover check --from-env` as a config, and serve that with --address"
        )
    elif os.environ.get(ON_RUNPOD):
        run_worker(logs=verbose)
        return
    else:
        file = from_env.load_setup().file
        from_env.require_access(from_env.with_address(file, host, port))
    file = from_env.with_address(file, host, port)
    if address is None:
        from_env.export_store_variables(file)
    cpus = cpus_with_room() if model else None
    with (
        contextlib.suppress(KeyboardInterrupt),
        serving(file, address, logs=verbose, cpus=cpus) as url,
    ):
        _announce(file, url)
        _watch(file)


def _announce(file: ServeFile, url: str) -> None:
    from serve_app.cluster.state import discovery

    results.print(f"\nDrover is serving {', '.join(file.models) or 'no model yet'} at {url}/v1\n")
    cluster = discovery.read_state(30)
    tasks = {n: m.facts.task if m.facts else m.config.task for n, m in cluster.models.items()}
    name = min(file.models, key=lambda n: tasks.get(n) not in ("generate", None), default=None)
    if name is None:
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
    data = shlex.quote(json.dumps({"model": name} | body))
    results.print(f"  curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d {data}\n")


def _watch(file: ServeFile) -> None:
    """Tells of each change in a model's state, and ends if the cluster does."""
    from serve_app.cluster.state import discovery

    last_printed: dict[str, str] = {}
    last_seen, had_ingress = time.monotonic(), True
    while True:
        try:
            cluster = discovery.read_state()
            last_seen = time.monotonic()
        except Exception as error:
            if time.monotonic() - last_seen > 45:
                raise DroverError(f"the Ray cluster no longer answers: {error}") from None
        else:
            if had_ingress and not cluster.ingresses:
                warn("the cluster's ingress has been removed; nothing can reach these models now")
            had_ingress = bool(cluster.ingresses)
            for name in file.models.keys() & cluster.models.keys():
                now = cluster.models[name].model
                line = f"{name}: {now.state}, replicas: {now.replicas}"
                line += f" ({now.reason})" if now.reason else ""
                if last_printed.setdefault(name, line) != line:
                    last_printed[name] = line
                    say(line)
        time.sleep(4)
