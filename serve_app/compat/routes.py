"""What a RunPod worker or a Space adds to the API: web search in chat, and /runsync."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import AnyRoute, ApiProtocol, Route, SocketRoute, Stream
from serve_app.api.request.stages import ApiRequest
from serve_app.compat.runpod import runsync
from serve_app.compat.runpod.job_input import CHAT, COMPLETIONS, MODELS, ROUTES
from serve_app.compat.search.client import Search, enabled
from serve_app.compat.search.grounded import GroundedChat
from serve_app.config.variables import Variables


def with_compat(protocols: Sequence[ApiProtocol]) -> list[ApiProtocol]:
    """Raises ConfigError if search is on and its variables are wrong."""
    if enabled(variables := Variables(os.environ)):
        protocols = _changed(protocols, partial(_searching, GroundedChat(Search(variables))))
    protocols = _changed(_changed(protocols, _with_sampling_params), _under_endpoints)
    routes = {r.path: r for each in protocols for r in each.routes if isinstance(r, Route)}
    return [*protocols, runsync.protocol(routes)]


def _changed(
    protocols: Sequence[ApiProtocol], change: Callable[[AnyRoute], AnyRoute]
) -> list[ApiProtocol]:
    return [replace(each, routes=tuple(map(change, each.routes))) for each in protocols]


def _searching(chat: GroundedChat, route: AnyRoute) -> AnyRoute:
    is_chat = isinstance(route, Route) and route.path == CHAT
    return Route(CHAT, chat.handle, route.aliases) if is_chat else route


def _with_sampling_params(route: AnyRoute) -> AnyRoute:
    """Jobs for RunPod's vLLM worker nest their settings. All kinds of job end at these routes."""
    if not (isinstance(route, Route) and route.path in (CHAT, COMPLETIONS)):
        return route

    async def handle(request: ApiRequest, body: Json) -> Json | Stream:
        if "sampling_params" in body:
            own = {k: v for k, v in body.items() if k != "sampling_params" and v is not None}
            body = Fields(body).child("sampling_params").values | own
        return await route.handle(request, body)

    return replace(route, handle=handle)


def _under_endpoints(route: AnyRoute) -> AnyRoute:
    """RunPod serves OpenAI's routes under an endpoint's id."""
    if route.path not in (*ROUTES, MODELS) or isinstance(route, SocketRoute):
        return route
    return replace(route, aliases=(*route.aliases, *runsync.sdk_paths(f"/openai{route.path}")))
