"""`drover runpod`"""

import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from serve_app.cli import from_env
from serve_app.cli.session import serving
from serve_app.cluster.launcher.local_node import free_port
from serve_app.config.text import read_text
from serve_app.config.variables import Variables
from serve_app.errors import ConfigError
from serve_app.jobs.endpoint import find_key

ON_RUNPOD = "RUNPOD_WEBHOOK_GET_JOB"
"""RunPod sets this for a serverless worker. Without it, the SDK runs locally."""
_JOB_FILE = Path("test_input.json")


def runpod(
    test_input: Annotated[
        str | None, typer.Option("--test-input", "--test_input", help="Run this one job and exit.")
    ] = None,
    api_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve the SDK's local API on loopback.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Use this running Drover instead.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print Ray's logs too.")] = False,
) -> None:
    """Take jobs through RunPod's SDK. The environment describes the model."""
    if test_input and api_port:
        raise ConfigError("give --test-input or --api-port, not both")
    if not (test_input or api_port or os.environ.get(ON_RUNPOD)):
        if not _JOB_FILE.exists():
            raise ConfigError(f"away from RunPod, give --test-input, --api-port or a {_JOB_FILE}")
        test_input = read_text(_JOB_FILE)
    arguments = []
    if test_input is not None:
        arguments = ["--test_input", _checked(test_input)]
    elif api_port:
        arguments = ["--rp_serve_api", "--rp_api_host=127.0.0.1", f"--rp_api_port={api_port}"]
    run_worker(*arguments, url=url, logs=verbose)


def run_worker(*arguments: str, url: str | None = None, logs: bool = False) -> None:
    """Runs the SDK with these arguments until it ends."""
    if not importlib.util.find_spec("runpod"):
        raise ConfigError("RunPod's SDK is not installed; install Drover with its `runpod` extra")
    from serve_app.compat.runpod.worker import Worker

    concurrency = Variables(os.environ).number("MAX_CONCURRENCY", 8, 1)
    endpoint = contextlib.nullcontext(url) if url else _own_endpoint(logs)
    with contextlib.suppress(KeyboardInterrupt), endpoint as base:
        from runpod import serverless

        worker = Worker(base, find_key())
        sys.argv[1:] = arguments  # The SDK takes its settings from nowhere else.
        serverless.start(
            {
                "handler": worker.whole if "--test_input" in arguments else worker.stream,
                "concurrency_modifier": lambda _: concurrency,
                "return_aggregate_stream": True,
            }
        )


@contextlib.contextmanager
def _own_endpoint(logs: bool) -> Iterator[str]:
    file = from_env.load_setup().file
    from_env.export_store_variables(file)
    os.environ.pop("DROVER_API_KEY", None)  # That key is for another endpoint, not this one.
    # The worker fetches its jobs from RunPod, so only it needs to reach the endpoint.
    file = from_env.with_address(file, "127.0.0.1", free_port())
    with serving(file, None, logs=logs) as launch:
        yield launch.url


def _checked(text: str) -> str:
    try:
        job = json.loads(text)
    except ValueError as error:
        raise ConfigError(f"the test input is not JSON: {error}") from None
    if not isinstance(job, dict) or "input" not in job:
        raise ConfigError('the test input must be a job, such as {"input": {"prompt": "Hello"}}')
    return text
