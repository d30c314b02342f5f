"""Responses over a WebSocket, where the last response can be continued or steered."""

from dataclasses import dataclass

import orjson

from serve_app.api.body import Json, too_large
from serve_app.api.error_replies import error_body
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Session, Stream
from serve_app.api.protocols.openai.responses.events import Events
from serve_app.api.protocols.openai.responses.items import given_items
from serve_app.api.protocols.openai.responses.steering import (
    Steering,
    check,
    refusal,
    required_input,
)
from serve_app.api.protocols.openai.responses.turn import NOT_FOUND, Turn
from serve_app.api.request.service import Service
from serve_app.api.request.stages import ApiRequest
from serve_app.errors import DroverError, NotFound

MOST_STREAMS = 32
_CREATE, _STEER = "response.create", "response.steer"
_OWN = ("type", "stream_id", "generate", "previous_response_id")


@dataclass(frozen=True, slots=True)
class _Running:
    stream_id: str
    steering: Steering


@dataclass(frozen=True, slots=True)
class _Remembered:
    stream_id: str
    steering: Steering
    items: bytes
    """The whole conversation, as JSON."""
    settings: bytes
    """Its request without the input, as JSON, for a successor to inherit."""
    required: list[Json]
    """The results of its calls, without which no steer is applied."""

    @property
    def size(self) -> int:
        """What counts towards `limits.max_buffered`."""
        return len(self.items) + len(self.settings)


class ResponseSession(Session):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._remembered: dict[str, _Remembered] = {}
        """The last response of each `stream_id`, by its own id."""
        self._running: _Running | None = None
        self._parent = ""
        """The remembered response that the open request replaces, and whose steers it holds."""
        self._automatic = False
        """Whether the open request is a successor that the client did not send."""
        self._notices: list[bytes] = []

    def intercept(self, body: Json) -> bool:
        if body.get("type") == _STEER:
            self._steer(body)
            return True
        if parent := self._continued_by(body):
            parent.steering.continued = True
        return False

    async def handle(self, request: ApiRequest, body: Json) -> Json | Stream:
        event = Fields(body, ignored=request.ignored)
        event.choice("type", (_CREATE, _STEER))
        stream_id, previous = event.text("stream_id"), event.text("previous_response_id")
        fields = event.derived({k: v for k, v in body.items() if k not in _OWN})
        if self._continued_by(body):
            self._parent = previous
        if previous in self._remembered or not (previous and self._service.storage):
            fields.values["input"] = self._conversation(event, previous)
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
        asked = await turn.parse(previous_response_id=previous or None)
        events, replies = Events(_lane(body)), not (asked.prewarm or asked.compacts)
        steering = Steering(self._service, events, self._notices.append, possible=replies)
        running = self._running = _Running(stream_id, steering)

        async def keep(response: Json) -> Json:
            response = await turn.keep(response)
            self._remember(running, body, items, response)
            return response

        return await asked.answer(await resolved.admit(), keep, stream=True, steering=steering)

    def refuse(self, body: Json, error: DroverError) -> Json:
        if not self._automatic and self._continued_by(body):
            self._parent = body["previous_response_id"]
        if self._parent:
            self._remembered[self._parent].steering.hand_back(error.message)
        if self._automatic:
            self._parent = ""  # The client can still continue it, with the input that came back.
        return {"type": "error", "status": error.status} | error_body(error) | _lane(body)

    def follow_up(self) -> Json | None:
        if self._running:
            self._running.steering.hand_back("Its response failed, or was too large to keep.")
        self._forget_parent()
        self._running, self._automatic = None, False
        due = []
        for response_id, each in self._remembered.items():
            if each.steering.waiting and not each.steering.continued:
                if each.required:
                    each.steering.announce(each.required)
                else:
                    due.append(response_id)
        if not due:
            return None
        self._parent, self._automatic = due[0], True
        settings: Json = orjson.loads(self._remembered[self._parent].settings)
        return settings | {"previous_response_id": self._parent}

    def notices(self) -> bytes:
        data = b"".join(self._notices)
        self._notices.clear()
        return data

    def close(self) -> None:
        if self._running:
            self._running.steering.clear()
        for response_id in list(self._remembered):
            self._forget(response_id)

    def _steer(self, body: Json) -> None:
        target = self._target(body)
        try:
            check(body)
            if not target or body["previous_response_id"] == self._parent:
                raise NotFound(
                    "Only the newest response of a stream on this connection can be steered.",
                    code="response_not_found",
                )
            target.steering.accept(body)
        except DroverError as error:
            events = target.steering.events if target else Events()
            self._notices.append(refusal(events, body, error))

    def _target(self, body: Json) -> _Running | _Remembered | None:
        if not (previous := body.get("previous_response_id")) or not isinstance(previous, str):
            return None
        if self._running and self._running.steering.events.response_id == previous:
            return self._running
        return self._remembered.get(previous)

    def _continued_by(self, body: Json) -> _Running | _Remembered | None:
        """A request on another stream only branches from the response that it names."""
        target = self._target(body) if body.get("type") == _CREATE else None
        return target if target and target.stream_id == (body.get("stream_id") or "") else None

    def _conversation(self, event: Fields, previous: str) -> list[Json]:
        new = given_items(event)
        if not previous:
            return new
        if not (earlier := self._remembered.get(previous)):
            problem = "is not the last response of a stream on this connection; send all the input"
            raise event.bad("previous_response_id", problem, code=NOT_FOUND)
        items: list[Json] = orjson.loads(earlier.items)
        calls = {item["call_id"] for item in items if isinstance(item.get("call_id"), str)}
        for item in event.derived({"input": new}).children("input"):
            if item.text("type").endswith("_call_output") and item.text("call_id") not in calls:
                raise item.bad("call_id", "names no call in this conversation")
            calls.add(item.text("call_id"))
        if previous == self._parent:
            new = earlier.steering.items() + new
        if len(earlier.items) + len(orjson.dumps(new)) > self._service.config.limits.max_body:
            raise too_large(self._service.config.limits)
        return items + new

    def _remember(self, running: _Running, body: Json, items: list[Json], response: Json) -> None:
        self._forget_parent()
        stream_id, output = running.stream_id, response["output"]
        others = [key for key, each in self._remembered.items() if each.stream_id != stream_id]
        for response_id in self._remembered.keys() - set(others[1 - MOST_STREAMS :]):
            self._forget(response_id)
        settings = orjson.dumps(body | {"input": []})
        kept = _Remembered(
            stream_id,
            running.steering,
            orjson.dumps(items + output),
            settings,
            required_input(output),
        )
        try:
            self._service.buffer(kept.size)
        except DroverError:
            return  # The client is told when it names this response, and then sends it all.
        self._remembered[response["id"]], self._running = kept, None

    def _forget_parent(self) -> None:
        """It is replaced if its continuation succeeded, and can't be trusted if that failed."""
        if parent := self._parent:
            # Its steers went into a response that began, unless `refuse` has handed them back.
            self._remembered[parent].steering.clear()
            self._forget(parent)
        self._parent = ""

    def _forget(self, response_id: str) -> None:
        gone = self._remembered.pop(response_id)
        gone.steering.hand_back("A later response has taken the place of its own.")
        self._service.buffer(-gone.size)


def _lane(body: Json) -> Json:
    stream_id = body.get("stream_id")
    return {"stream_id": stream_id[:256]} if isinstance(stream_id, str) else {}
