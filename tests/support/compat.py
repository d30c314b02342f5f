"""The commands and the API of the drop-in mode, without Ray."""

import os
import sys
from contextlib import contextmanager
from unittest.mock import patch

import typer

from serve_app.api.app import PROTOCOLS
from serve_app.cli import check, runpod, search, serve
from serve_app.compat.routes import with_compat
from tests.support.local_api import serving

commands = typer.Typer(pretty_exceptions_enable=False)
for command in (serve.serve, check.check, search.search, runpod.runpod):
    commands.command()(command)


@contextmanager
def environment(**variables):
    """These variables, and none of the developer's that the mode would read."""
    usual = ("PATH", "HOME", "XDG_STATE_HOME")
    kept = {k: v for k, v in os.environ.items() if k in usual or k.startswith("RAY_")}
    with patch.dict(os.environ, kept | variables, clear=True):
        yield


def drover(*words):
    """Runs a command in this process. Its errors are raised."""
    commands(list(words), standalone_mode=False)


def serving_extras(backend, **settings):
    return serving(backend, protocols=with_compat(PROTOCOLS), **settings)


def runpod_command(*words):
    program = "from serve_app.cli.runpod import runpod, typer; typer.run(runpod)"
    return [sys.executable, "-c", program, *words]
