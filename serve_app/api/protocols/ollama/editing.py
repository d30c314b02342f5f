"""/api/pull and /api/delete, which add a model to the config and remove one."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import aclosing

import orjson
from starlette.responses import Response, StreamingResponse

from serve_app.api.backend import ModelEditor, PullProgress
from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocols.ollama.renderer import LineRenderer, render_error
from serve_app.api.request.resources import ResourceRequest
from serve_app.errors import BadRequest, ConfigError, DroverError, Forbidden, NotFound
from serve_app.store.source import HubSource, parse_source

HUB = "hf.co/"
_SUCCESS = {"status": "success"}


async def pull(request: ResourceRequest) -> Json | Response:
    editor, fields = _editor(request), Fields(await request.json())
    name, stream = _name(fields), fields.flag("stream", True)
    # A chat UI's "update" pulls every model by the name that it is listed under.
    steps = _nothing() if request.service.catalog(request.key).named(name) else None
    steps = steps or _steps(editor, _hub_source(name), name)
    if stream:
        return StreamingResponse(_lines(steps), media_type=LineRenderer.media_type)
    async for _ in steps:
        pass
    return _SUCCESS


async def delete(request: ResourceRequest) -> Response:
    editor, name = _editor(request), _name(Fields(await request.json()))
    catalog = request.service.catalog(request.key)
    if not (model := catalog.named(name)):
        raise NotFound(f"model '{name}' not found", code="model_not_found")
    catalog.check_allowed(model)
    await editor.remove(model.name)
    return Response()


def _editor(request: ResourceRequest) -> ModelEditor:
    if not request.key.admin:
        raise Forbidden(
            "Adding and removing models needs an API key with `admin: true`. Make one with "
            "`drover keys create NAME --admin`, or use `drover add` and `drover rm`.",
            code="admin_required",
        )
    if not request.service.editor:
        raise BadRequest("This server can't change its models.")
    return request.service.editor


def _name(fields: Fields) -> str:
    name = (fields.text("name") or fields.text("model", None)).strip()
    if len(name) > 256 or not name.isprintable():
        raise fields.bad("model", "must be one line of at most 256 characters")
    return name


def _hub_source(name: str) -> str:
    """A path or a URL would let a client read the server's files, or reach its network."""
    try:
        source = None if "://" in name else parse_source(name)
    except ConfigError:
        source = None
    if not isinstance(source, HubSource) or source.revision not in (None, "main"):
        raise BadRequest(
            f"'{name}' is not a Hugging Face repository, which is all that can be pulled here. "
            f"Write it like {HUB}unsloth/Qwen3.5-9B-GGUF:Q4_K_M.",
            param="model",
        )
    return f"{HUB}{source}"


async def _nothing() -> AsyncIterator[Json]:
    yield {"status": "using the model that is here"}


async def _steps(editor: ModelEditor, source: str, name: str) -> AsyncIterator[Json]:
    yield {"status": "pulling manifest"}
    async with aclosing(editor.add(source, name.removesuffix(":latest"))) as steps:
        async for step in steps:
            yield _step(step)


def _step(step: PullProgress) -> Json:
    if not step.total:
        return {"status": step.text}
    # Clients keep one bar for each digest.
    digest = hashlib.sha256(step.text.encode()).hexdigest()
    counts = {"total": step.total, "completed": step.done}
    return {"status": f"pulling {step.text}", "digest": f"sha256:{digest}"} | counts


async def _lines(steps: AsyncIterator[Json]) -> AsyncIterator[bytes]:
    try:
        async for step in steps:
            yield orjson.dumps(step) + b"\n"
        last = _SUCCESS
    except DroverError as error:
        last = render_error(error)
    yield orjson.dumps(last) + b"\n"
