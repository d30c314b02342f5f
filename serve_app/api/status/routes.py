"""The routes that serve the status document and its page."""

from collections.abc import Callable
from importlib.resources import files

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from serve_app.api.http.endpoint import caller
from serve_app.api.status.document import Status

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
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


def status_routes(read: Callable[[], Status]) -> list[Route]:
    """`read` runs on the event loop, so it must not block."""
    assets = {
        file.name: (file.read_bytes(), media_type)
        for file in files("serve_app.api.status").joinpath("ui").iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }
    html, _ = assets.pop("index.html")

    async def status(request: Request) -> Response:
        key = caller(request)
        document = read() if key.models is None else read().limited_to(key.models)
        headers = {"cache-control": "no-store"}
        return Response(document.model_dump_json(), 200, headers, "application/json")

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

    return [Route("/status", status), Route("/ui", page), Route("/ui/{name:path}", asset)]
