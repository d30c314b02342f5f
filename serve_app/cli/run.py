"""`drover run`"""

import json
import os
import stat
import subprocess
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer
from filelock import FileLock

from serve_app.cli import endpoint_calls
from serve_app.cli.log_writer import start_logged
from serve_app.cli.models import add_source, model_names
from serve_app.cli.one_model import Gpus, given_gpus
from serve_app.cli.output import say
from serve_app.cli.running import Address, NotRunning, find_endpoint, settled
from serve_app.cli.server_record import records
from serve_app.config.home import state_home
from serve_app.config.temp_folder import is_full, usual_temp_folder
from serve_app.config.variables import variable
from serve_app.errors import ConfigError, DroverError
from serve_app.jobs.endpoint import EndpointConfig


def run(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="SOURCE|NAME", autocompletion=model_names)],
    prompt: Annotated[list[str] | None, typer.Argument(metavar="PROMPT")] = None,
    gpus: Gpus = 0,
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="For a server that this starts.")
    ] = 8000,
    address: Address = None,
) -> None:
    """Chat with a model. It is fetched and added, and a server started, if need be.

    Given a prompt or piped input, this prints the answer and exits. The server goes on.
    """
    from serve_app.cli.chat import answer, converse

    text = "\n\n".join(filter(None, (_piped(bool(prompt)), " ".join(prompt or ()))))
    if not text and not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError("give a prompt, pipe one in, or run this in a terminal")
    try:
        endpoint = find_endpoint(None, address)
    except NotRunning:
        if address:
            raise
        name = add_source(target, None, given_gpus(context, gpus), None)
        endpoint = _start_server(port)
    else:
        name = target
        # A server at DROVER_URL says for itself that it has no such model.
        if not (_has(endpoint, target) or (variable("DROVER_URL") and not address)):
            name = add_source(target, None, given_gpus(context, gpus), address)
    if text:
        answer(endpoint, name, [{"role": "user", "content": text}])
    else:
        converse(endpoint, name)


def _piped(has_prompt: bool) -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    # Programs that run commands often leave them a socket on which nothing ever comes.
    if has_prompt and stat.S_ISSOCK(os.fstat(sys.stdin.fileno()).st_mode):
        return ""
    data = sys.stdin.buffer.read()
    return data.decode(json.detect_encoding(data), "replace").strip()


def _has(endpoint: EndpointConfig, name: str) -> bool:
    listed = endpoint_calls.get(endpoint, "/v1/models")["data"]
    return any(name == model["id"] or name in model["aliases"] for model in listed)


def _start_server(port: int) -> EndpointConfig:
    """In a session of its own, so that it outlives this command and its terminal."""
    log = state_home() / "server.log"
    with FileLock(state_home() / ".start.lock"):
        if record := settled(None):  # Another `drover run` came first.
            return record.endpoint
        say(f"Starting a server, which goes on until `drover stop`. Its output is in {log}")
        for folder in (usual_temp_folder(), state_home()):
            if is_full(folder):
                raise DroverError(f"the disk that holds {folder} is full; free some space there")
        writer, process = start_logged(
            log, "serve_app.cli.main", "serve", f"--port={port}", "--added"
        )
        while process.poll() is None:
            for record in records():
                if record.pid == process.pid and record.state == "running":
                    return record.endpoint
            time.sleep(0.1)
    with suppress(subprocess.TimeoutExpired):  # One of the server's children may hold the pipe.
        writer.wait(5)
    said = log.read_text(errors="replace")
    raise DroverError(f"the server did not start: {said.rpartition('error: ')[2].strip()[-2000:]}")
