"""The routes that read, cancel and delete a stored response."""

from typing import TYPE_CHECKING

from starlette.responses import Response, StreamingResponse

from serve_app.api.body import Json
from serve_app.api.parsing.fields import INT_MAX
from serve_app.api.protocol import Renderer
from serve_app.api.protocols.openai.responses.background import follow
from serve_app.api.protocols.openai.responses.items import STATELESS
from serve_app.api.request.resources import ResourceRequest, as_list
from serve_app.errors import BadRequest, NotFound

if TYPE_CHECKING:
    from serve_app.database.responses import ResponseStore


async def retrieve(request: ResourceRequest) -> Json | Response:
    store, owner = _store_of(request), request.key.tenant
    if not (found := await store.get(owner, request.id)):
        raise _absent(request.id)
    if request.query("stream").lower() not in ("true", "1"):
        return found.response
    if not found.streamed:
        problem = "Only a response that was created with `background` and `stream` can be streamed."
        raise BadRequest(problem, param="stream")
    events = follow(store, owner, request.id, request.number("starting_after", -1, -1, INT_MAX))
    return StreamingResponse(events, 200, {"x-accel-buffering": "no"}, Renderer.media_type)


async def delete(request: ResourceRequest) -> Json:
    if not await _store_of(request).delete(request.key.tenant, request.id):
        raise _absent(request.id)
    return {"id": request.id, "object": "response.deleted", "deleted": True}


async def cancel(request: ResourceRequest) -> Json:
    store, (response_id, _, action) = _store_of(request), request.id.partition("/")
    if action != "cancel":
        raise NotFound("The only POST to a stored response is /v1/responses/{id}/cancel.")
    if not (found := await store.cancel(request.key.tenant, response_id)):
        raise _absent(response_id)
    if not found.response["background"]:
        raise BadRequest("Only a response that was created with `background` can be cancelled.")
    return found.response


async def input_items(request: ResourceRequest) -> Json:
    """All that the model was given, earlier turns included."""
    page = request.page(20, 100)
    if not (turns := await _store_of(request).turns(request.key.tenant, request.id)):
        raise _absent(request.id)
    items = [item for given, output in turns[:-1] for item in given + output] + turns[-1][0]
    # A client may send an item twice, and a cursor must name one place.
    items = list({item["id"]: item for item in items}.values())[:: -1 if page.newest_first else 1]
    ids = [item["id"] for item in items]
    if page.after and page.after not in ids:
        raise BadRequest("'after' names no item of this response.", param="after")
    start = ids.index(page.after) + 1 if page.after else 0
    return as_list([_in_full(item) for item in items[start : start + page.limit + 1]], page)


def _in_full(item: Json) -> Json:
    """Requests may leave out what the SDK's types for a listing need."""
    full = {"type": "message", "status": "completed"}
    full |= {name: value for name, value in item.items() if value is not None}
    if full["type"] != "message":
        return full
    kind = "output_text" if item["role"] == "assistant" else "input_text"
    parts = [{"text": item["content"]}] if isinstance(item["content"], str) else item["content"]
    usual: dict[str, Json] = {"output_text": {"annotations": []}, "input_image": {"detail": "auto"}}
    typed = [part | {"type": kind} if "text" in part else part for part in parts]
    return full | {"content": [usual.get(part["type"], {}) | part for part in typed]}


def _absent(response_id: str) -> NotFound:
    return NotFound(
        f"There is no response '{response_id[:100]}'. It was not stored, or it has expired.",
        param="id",
    )


def _store_of(request: ResourceRequest) -> "ResponseStore":
    if not request.service.storage:
        raise BadRequest(f"Responses are not kept: {STATELESS}.", code="not_stored")
    return request.service.storage.responses
