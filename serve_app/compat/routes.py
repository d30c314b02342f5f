"""The routes that are built on other routes: chat with web search, and /runsync."""

import os
from collections.abc import Sequence
from dataclasses import replace

from serve_app.api.backend import Backend
from serve_app.api.route import Route
from serve_app.compat.runpod.job_input import CHAT
from serve_app.compat.runpod.runsync import RunSync, failure
from serve_app.compat.search.client import Search, enabled
from serve_app.compat.search.grounded import GroundedChat
from serve_app.config.variables import Variables


def with_extras(routes: Sequence[Route], backend: Backend) -> tuple[Route, ...]:
    """Raises ConfigError if search is on and its variables are wrong."""
    table, variables = {route.path: route for route in routes}, Variables(os.environ)
    if enabled(variables):
        grounded = GroundedChat(table[CHAT], Search(variables), backend)
        table[CHAT] = replace(table[CHAT], handle=grounded.handle)
    return (*table.values(), Route("/runsync", RunSync(table, backend).handle, failure))
