"""Responses over a WebSocket, where a request can continue the last response on its connection."""

from dataclasses import dataclass

import orjson

from serve_app.api.body import Json, too_large
from serve_app.api.error_replies import error_body
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Session, Stream
from serve_app.api.protocols.openai.responses.items import given_items
from serve_app.api.protocols.openai.responses.turn import NOT_FOUND, Turn
from serve_app.api.request.service import Service
from serve_app.api.request.stages import ApiRequest
from serve_app.errors import DroverError

MOST_STREAMS = 32
_OWN = ("type", "stream_id", "generate", "previous_response_id")


@dataclass(frozen=True, slots=True)
class _Remembered:
    stream_id: str
    items: bytes
    """The whole conversation as JSON, whose size counts towards `limits.max_buffered`."""


class ResponseSession(Session):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._remembered: dict[str, _Remembered] = {}
        """The last response of each `stream_id`, by its own id."""

    async def handle(self, request: ApiRequest, body: Json) -> Json | Stream:
        event = Fields(body, ignored=request.ignored)
        event.choice("type", ("response.create",))
        stream_id, previous = event.text("stream_id"), event.text("previous_response_id")
        fields = event.derived({k: v for k, v in body.items() if k not in _OWN})
        if previous in self._remembered or not (previous and self._service.storage):
            fields.values["input"] = self._conversation(event, previous, stream_id)
        else:
            fields.values["previous_response_id"] = previous
        resolved = request.resolve(body, "generate")
        if fields.values.pop("background", None):
            event.ignore("background")
        turn = await Turn.read(request, fields)
        items = given_items(turn.fields)
        if not event.flag("generate", True):
            turn.fields.values["prompt_cache_options"] = {"prewarm": True}
            # Codex sends its instructions and tools ahead, and templates need a user's turn.
            turn.fields.values["input"] = items or ""

        async def keep(response: Json) -> Json:
            response = await turn.keep(response)
            self._remember(stream_id, items, response)
            return response

        asked = await turn.parse(previous_response_id=previous or None)
        return await asked.answer(await resolved.admit(), keep, stream=True, lane=_lane(body))

    def render_error(self, body: Json, error: DroverError) -> Json:
        return {"type": "error", "status": error.status} | error_body(error) | _lane(body)

    def close(self) -> None:
        for response_id in list(self._remembered):
            self._forget(response_id)

    def _conversation(self, event: Fields, previous: str, stream_id: str) -> list[Json]:
        new = given_items(event)
        if not previous:
            return new
        if not (earlier := self._remembered.get(previous)):
            problem = "is not the last response of a stream on this connection; send all the input"
            raise event.bad("previous_response_id", problem, code=NOT_FOUND)
        if earlier.stream_id == stream_id:
            # It is replaced if this request succeeds, and can't be trusted if it fails.
            self._forget(previous)
        items: list[Json] = orjson.loads(earlier.items)
        calls = {item["call_id"] for item in items if isinstance(item.get("call_id"), str)}
        for item in event.derived({"input": new}).children("input"):
            if item.text("type").endswith("_call_output") and item.text("call_id") not in calls:
                raise item.bad("call_id", "names no call in this conversation")
            calls.add(item.text("call_id"))
        if len(earlier.items) + len(orjson.dumps(new)) > self._service.config.limits.max_body:
            raise too_large(self._service.config.limits)
        return items + new

    def _remember(self, stream_id: str, items: list[Json], response: Json) -> None:
        others = [key for key, each in self._remembered.items() if each.stream_id != stream_id]
        for response_id in self._remembered.keys() - set(others[1 - MOST_STREAMS :]):
            self._forget(response_id)
        data = orjson.dumps(items + response["output"])
        try:
            self._service.buffer(len(data))
        except DroverError:
            return  # The client is told when it names this response, and then sends it all.
        self._remembered[response["id"]] = _Remembered(stream_id, data)

    def _forget(self, response_id: str) -> None:
        self._service.buffer(-len(self._remembered.pop(response_id).items))


def _lane(body: Json) -> Json:
    stream_id = body.get("stream_id")
    return {"stream_id": stream_id[:256]} if isinstance(stream_id, str) else {}
