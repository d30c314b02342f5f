"""The ASGI app and its route table. No other path reaches an engine."""

from collections.abc import Sequence

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from serve_app.api import faults
from serve_app.api.access import catalog
from serve_app.api.access.keys import Key, check_access
from serve_app.api.backend import Backend
from serve_app.api.http.endpoint import Endpoint, secrets_in
from serve_app.api.protocols.anthropic import messages
from serve_app.api.protocols.llamacpp import completion
from serve_app.api.protocols.openai import chat, completions, responses, vectors
from serve_app.api.protocols.openai.responses_input import STATELESS
from serve_app.api.route import Route
from serve_app.api.service import Observer, Service
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest, DroverError, NotFound

ROUTES = (
    Route("/v1/chat/completions", chat.handle),
    Route("/v1/completions", completions.handle),
    Route("/v1/embeddings", vectors.embed),
    Route("/v1/rerank", vectors.rerank),
    Route("/v1/responses", responses.handle),
    Route("/v1/messages", messages.handle, faults.anthropic_error),
    Route("/v1/messages/count_tokens", messages.count_tokens, faults.anthropic_error),
    Route("/completion", completion.completion),
    Route("/infill", completion.infill),
    Route("/tokenize", completion.tokenize),
    Route("/detokenize", completion.detokenize),
)
_CAN_SERVE = ("ready", "asleep", "idle")


def create_app(
    config: IngressConfig,
    backend: Backend,
    *,
    host: str,
    observe: Observer | None = None,
    routes: Sequence[Route] = ROUTES,
) -> Starlette:
    """Raises ConfigError if serving on `host` would not be safe. See `check_access`."""
    service = Service(config, backend, check_access(config, host), observe)
    app = Starlette(
        routes=[
            *(routing.Route(r.path, Endpoint(service, r), methods=["POST"]) for r in routes),
            routing.Route("/v1/responses/{rest:path}", _stored, methods=["GET", "POST", "DELETE"]),
            routing.Route("/v1/models", _models),
            routing.Route("/v1/models/{name:path}", _model),
            routing.Route("/health", _health),
            routing.Route("/ready", _ready),
        ],
        middleware=[_cors(config)] if config.cors_origins else [],
        exception_handlers={DroverError: _refuse, HTTPException: _refuse},
    )
    # A redirect would be built from the Host header, and loses the key in most clients.
    app.router.redirect_slashes = False
    app.state.service = service
    return app


def caller(request: Request) -> Key:
    """The request's key. Without a valid one it raises, and the app answers 401."""
    return _service(request).keys.identify(secrets_in(dict(request.scope["headers"])))


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def _cors(config: IngressConfig) -> Middleware:
    return Middleware(
        CORSMiddleware,
        allow_origins=[origin.rstrip("/") for origin in config.cors_origins],
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "x-drover-replica", "retry-after"],
    )


async def _models(request: Request) -> Response:
    key = caller(request)
    models = sorted(_service(request).backend.models(), key=lambda model: model.name)
    data = [catalog.describe(model) for model in models if catalog.allowed(model, key)]
    return JSONResponse({"object": "list", "data": data})


async def _model(request: Request) -> Response:
    if not (name := request.path_params["name"]):
        return await _models(request)
    key, service = caller(request), _service(request)
    model = catalog.choose(service.backend.models(), name, key, service.config)
    catalog.check_allowed(model, key)
    return JSONResponse(catalog.describe(model, name))


async def _stored(request: Request) -> Response:
    caller(request)
    raise BadRequest(f"Only POST /v1/responses is served: {STATELESS}.", code="not_stored")


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _ready(request: Request) -> Response:
    if any(model.state in _CAN_SERVE for model in _service(request).backend.models()):
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "unavailable"}, 503)


async def _refuse(request: Request, cause: Exception) -> Response:
    path = request.scope["path"][:200]
    headers = dict(cause.headers or {}) if isinstance(cause, HTTPException) else {}
    if isinstance(cause, DroverError):
        error = cause
    elif "Allow" in headers:
        error = faults.WrongMethod(f"{path} takes {headers['Allow']}, not {request.method}.")
    else:
        known = sorted(r.path for r in request.app.routes if "{" not in r.path)
        error = NotFound(f"There is no route {path}. The routes are: {', '.join(known)}.")
    shape = faults.anthropic_error if path.startswith("/v1/messages") else faults.openai_error
    return JSONResponse(shape(error), error.status, headers | faults.error_headers(error))
