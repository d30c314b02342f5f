"""What a RunPod worker or a Space adds to the API: web search in chat, and /runsync."""

import os
from collections.abc import Sequence
from dataclasses import replace

from serve_app.api.protocol import ApiProtocol, Route
from serve_app.compat.runpod import runsync
from serve_app.compat.runpod.job_input import CHAT
from serve_app.compat.search.client import Search, enabled
from serve_app.compat.search.grounded import GroundedChat
from serve_app.config.variables import Variables


def with_compat(protocols: Sequence[ApiProtocol]) -> list[ApiProtocol]:
    """Raises ConfigError if search is on and its variables are wrong."""
    if enabled(variables := Variables(os.environ)):
        grounded = Route(CHAT, GroundedChat(Search(variables)).handle)
        protocols = [
            replace(each, routes=tuple(grounded if r.path == CHAT else r for r in each.routes))
            for each in protocols
        ]
    routes = {r.path: r for each in protocols for r in each.routes if isinstance(r, Route)}
    return [*protocols, runsync.protocol(routes)]
