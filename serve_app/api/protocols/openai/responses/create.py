"""The routes that take a conversation: to answer it, to compact it, or to count its tokens."""

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Stream
from serve_app.api.protocols.openai.responses import background
from serve_app.api.protocols.openai.responses.items import given_items
from serve_app.api.protocols.openai.responses.turn import Turn
from serve_app.api.request.stages import ApiRequest


async def create(request: ApiRequest, body: Json) -> Json | Stream:
    resolved, fields = request.resolve(body, "generate"), Fields(body, ignored=request.ignored)
    turn = await Turn.read(request, fields)
    asked, stream = await turn.parse(), fields.flag("stream")
    if turn.background:
        return await background.enqueue(resolved, turn, asked, stream=stream)
    return await asked.answer(await resolved.admit(), turn.keep, stream=stream)


async def compact(request: ApiRequest, body: Json) -> Json:
    fields = Fields(body)
    fields.need("model")
    fields.need("previous_response_id" if "previous_response_id" in fields else "input")
    items = [*given_items(fields), {"type": "compaction_trigger"}]
    plain = dict.fromkeys(("store", "background", "stream"), False)
    response = await create(request, body | plain | {"input": items})
    assert not isinstance(response, Stream)
    kept = {name: response[name] for name in ("id", "created_at", "output", "usage")}
    return kept | {"object": "response.compaction"}


async def count_tokens(request: ApiRequest, body: Json) -> Json:
    resolved = request.resolve(body, "generate")
    turn = await Turn.read(request, Fields(body, ignored=request.ignored))
    asked = await turn.parse()
    tokens = await asked.chat.count_tokens(await resolved.admit())
    return {"object": "response.input_tokens", "input_tokens": tokens}
