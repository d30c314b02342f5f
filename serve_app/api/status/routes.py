"""The routes that serve the status document, usage, metrics and the page."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from serve_app.api.http.endpoint import caller
from serve_app.api.request.resources import ResourceRequest
from serve_app.api.request.service import Service
from serve_app.api.status.document import Status
from serve_app.api.status.metrics import merged
from serve_app.api.status.usage import MOST_DAYS, USUAL_DAYS, first_day, usage_document

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_PRIVATE = {"cache-control": "no-store"}
_PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def status_routes(
    service: Service,
    read: Callable[[], Awaitable[Status]],
    scrape: Callable[[], Awaitable[list[str]]],
) -> list[Route]:
    """`scrape` gives each node's page of metrics."""
    assets = {
        file.name: (file.read_bytes(), media_type)
        for file in files("serve_app.api.status").joinpath("ui").iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }
    html, _ = assets.pop("index.html")

    async def status(request: Request) -> Response:
        key = caller(request)
        document = await read()
        if key.models is not None:
            document = document.limited_to(key.models)
        if not key.sees_all:
            document = document.model_copy(update={"problems": ()})
        return Response(document.model_dump_json(), 200, _PRIVATE, "application/json")

    async def usage(request: Request) -> Response:
        key = caller(request)
        days = ResourceRequest(service, key, request).number("days", USUAL_DAYS, 1, MOST_DAYS)
        found = await service.usage.since(first_day(days))
        own = {group: used for group, used in found.items() if group.key == key.name}
        document = usage_document(found if key.sees_all else own, stored=bool(service.storage))
        return JSONResponse(document, 200, _PRIVATE)

    async def metrics(request: Request) -> Response:
        key = caller(request)
        models = {model.name for model in service.catalog(key).visible()}
        text = await asyncio.to_thread(merged, await scrape(), key, models)
        return Response(text, 200, _PRIVATE, "text/plain; version=0.0.4; charset=utf-8")

    # The page holds no data, and has to load before it can ask for a key.
    async def page(request: Request) -> Response:
        return Response(html, 200, _PAGE_HEADERS, "text/html")

    async def asset(request: Request) -> Response:
        if not (name := request.path_params["name"]):
            # Relative, like the page's own links, so that any prefix or proxy may be in front.
            return RedirectResponse("../ui")
        if name not in assets:
            raise HTTPException(404)
        content, media_type = assets[name]
        return Response(content, 200, _PAGE_HEADERS, media_type)

    return [
        Route("/status", status),
        Route("/usage", usage),
        Route("/metrics", metrics),
        Route("/ui", page),
        Route("/ui/{name:path}", asset),
    ]
