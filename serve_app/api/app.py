"""The ASGI app: every protocol's routes, and the probes. No other path reaches an engine."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from serve_app.api.access.keys import check_access
from serve_app.api.backend import Backend, ModelEditor
from serve_app.api.error_replies import error_body, error_headers
from serve_app.api.http.endpoint import Endpoint, caller
from serve_app.api.http.websocket import SocketEndpoint
from serve_app.api.protocol import (
    AnyRoute,
    ApiProtocol,
    InfoRoute,
    ResourceRoute,
    Route,
    SocketRoute,
)
from serve_app.api.protocols import anthropic, llamacpp, ollama, openai
from serve_app.api.request.record import CLIENT_LEFT
from serve_app.api.request.resources import ResourceRequest
from serve_app.api.request.service import Observer, Service
from serve_app.config.ingress import IngressConfig
from serve_app.errors import DroverError, NotFound, WrongMethod

PROTOCOLS = (openai.PROTOCOL, anthropic.PROTOCOL, llamacpp.PROTOCOL, ollama.PROTOCOL)
logger = logging.getLogger("drover.ingress")
_RATE_FACTS = ("limit", "remaining", "reset")
_CAN_SERVE = ("ready", "asleep", "idle")


def create_app(
    config: IngressConfig,
    backend: Backend,
    *,
    host: str,
    observe: Observer | None = None,
    protocols: Sequence[ApiProtocol] = PROTOCOLS,
    editor: ModelEditor | None = None,
    local_secret: str = "",
) -> Starlette:
    """Raises ConfigError if serving on `host` would not be safe. Serve it inside `working`."""
    service = Service(config, backend, check_access(config, host, local_secret), observe, editor)

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def ready(request: Request) -> Response:
        if any(model.state in _CAN_SERVE for model in backend.models()):
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "unavailable"}, 503)

    routes = [
        m for each in protocols for route in each.routes for m in _mounted(service, each, route)
    ]
    refuse = partial(_refuse, protocols)
    app = Starlette(
        routes=[*routes, routing.Route("/health", health), routing.Route("/ready", ready)],
        middleware=[_cors(config)] if config.cors_origins else [],
        exception_handlers={DroverError: refuse, HTTPException: refuse, Exception: refuse},
    )
    # A redirect would be built from the Host header, and loses the key in most clients.
    app.router.redirect_slashes = False
    app.state.service = service
    app.state.workers = [worker for each in protocols for worker in each.workers]
    return app


@asynccontextmanager
async def working(app: Starlette) -> AsyncIterator[None]:
    """Runs what goes on between requests: saving usage, and stored work."""
    service: Service = app.state.service
    for fault in service.keys.faults():
        logger.error(fault)
    if not (storage := service.storage):
        if service.limits_tokens():
            logger.warning("With no `state_dir`, a restart gives keys their `tokens_per_day` again")
        yield
        return
    await service.usage.start(service.limits_tokens())
    jobs = [service.usage.run(service.limits_tokens), storage.keep_purging()]
    tasks = [asyncio.create_task(job) for job in (*jobs, *(w(service) for w in app.state.workers))]
    for task in tasks:
        task.add_done_callback(_log_failure)
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await service.usage.save()
        storage.database.close()


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.error("Work in the background has stopped", exc_info=error)


def _mounted(service: Service, protocol: ApiProtocol, route: AnyRoute) -> list[routing.BaseRoute]:
    paths = (route.path, *route.aliases)
    if isinstance(route, SocketRoute):
        return [routing.WebSocketRoute(path, SocketEndpoint(service, route)) for path in paths]
    if isinstance(route, Route):
        endpoint = Endpoint(service, route, protocol.render_error)
        return [routing.Route(path, endpoint, methods=["POST"]) for path in paths]

    async def answer(request: Request) -> Response:
        try:
            if isinstance(route, ResourceRoute):
                reply = await route.answer(ResourceRequest(service, caller(request), request))
                return reply if isinstance(reply, Response) else JSONResponse(reply)
            return _info(service, route, request)
        except DroverError as error:
            return JSONResponse(protocol.render_error(error), error.status, error_headers(error))
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)

    methods = (route.method,) if isinstance(route, ResourceRoute) else route.methods
    return [routing.Route(path, answer, methods=methods) for path in paths]


def _info(service: Service, route: InfoRoute, request: Request) -> Response:
    query, headers = request.query_params, request.headers
    given = {name: query[name] for name in route.query if name in query}
    given |= {name.replace("-", "_"): headers[name] for name in route.headers if name in headers}
    # An alias may have parameters that mean nothing here.
    given |= {k: v for k, v in request.path_params.items() if f"{{{k}" in route.path}
    catalog = () if route.public else (service.catalog(caller(request)),)
    reply = route.answer(*catalog, **given)
    return PlainTextResponse(reply) if isinstance(reply, str) else JSONResponse(reply)


def _cors(config: IngressConfig) -> Middleware:
    return Middleware(
        CORSMiddleware,
        allow_origins=[origin.rstrip("/") for origin in config.cors_origins],
        allow_methods=["GET", "POST", "DELETE"],
        allow_headers=["*"],
        expose_headers=[
            "x-request-id",
            "request-id",
            "x-drover-replica",
            "x-drover-ignored",
            "retry-after",
            *(f"x-ratelimit-{a}-{b}" for a in _RATE_FACTS for b in ("requests", "tokens")),
        ],
    )


async def _refuse(protocols: Sequence[ApiProtocol], request: Request, cause: Exception) -> Response:
    path = request.scope["path"][:200]
    headers = dict(cause.headers or {}) if isinstance(cause, HTTPException) else {}
    if isinstance(cause, DroverError):
        error = cause
    elif not isinstance(cause, HTTPException):
        # The status page takes a 500 with no message for the proxy's.
        logger.error("%s %r failed", request.method, path, exc_info=cause)
        error = DroverError(f"Drover failed on {path}. The server's log has the cause.")
    elif "Allow" in headers:
        error = WrongMethod(f"{path} takes {headers['Allow']}, not {request.method}.")
    else:
        known = sorted({r.path for r in request.app.routes if "{" not in r.path})
        error = NotFound(f"There is no route {path}. The routes are: {', '.join(known)}.")
    owners = (each for each in protocols if each.prefix and path.startswith(each.prefix))
    render = next((each.render_error for each in owners), error_body)
    return JSONResponse(render(error), error.status, headers | error_headers(error))
