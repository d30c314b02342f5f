"""User messages that are sent while a response runs, and wait for the response after it."""

from collections.abc import Callable
from dataclasses import dataclass

import orjson

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocols.openai.responses.events import Events
from serve_app.api.protocols.openai.responses.items import given_items
from serve_app.api.request.service import Service
from serve_app.database.rows import new_id
from serve_app.errors import BadRequest, DroverError, TooManyRequests

MOST_STEERS = 32
_PARTS = ("input_text", "input_image", "input_file")


@dataclass(slots=True)
class _Steer:
    id: str
    input: bytes
    """As JSON, whose size counts towards `limits.max_buffered`."""
    announced: bool = False


class Steering:
    """The steers of one response. Each that is accepted is later applied, or handed back."""

    def __init__(
        self, service: Service, events: Events, notify: Callable[[bytes], None], *, possible: bool
    ) -> None:
        self.events = events
        self.continued = False
        """Whether the client has sent the next request itself, which will take the steers."""
        self._service, self._notify, self._possible = service, notify, possible
        self._queued: list[_Steer] = []

    @property
    def waiting(self) -> bool:
        return bool(self._queued)

    def accept(self, body: Json) -> None:
        """Takes a message that has passed `check`, or raises."""
        if not self._possible:
            problem = "A response that only fills the cache or compacts can't be steered."
            raise BadRequest(problem, code="steering_not_supported")
        data = orjson.dumps(body["input"])
        size = len(data) + sum(len(steer.input) for steer in self._queued)
        if len(self._queued) == MOST_STEERS or size > self._service.config.limits.max_body:
            raise TooManyRequests(
                f"A response may have {MOST_STEERS} steers waiting, which together must fit in "
                "limits.max_body. Steer the next response instead.",
                code="too_many_pending_steers",
            )
        self._service.buffer(len(data))
        self._queued.append(steer := _Steer(new_id("steer_"), data))
        self._tell("accepted", {"steer": self._named(steer)})

    def announce(self, required: list[Json]) -> None:
        """Says once of each steer that it waits for these results."""
        why = {"reason": "waiting_for_required_input", "required_input": required}
        for steer in self._queued:
            if not steer.announced:
                steer.announced = True
                self._tell("pending", {"steer": self._named(steer)} | why)

    def items(self) -> list[Json]:
        inputs = (Fields({"input": orjson.loads(steer.input)}) for steer in self._queued)
        return [item for each in inputs for item in given_items(each)]

    def hand_back(self, cause: str) -> None:
        error = DroverError(f"The steer was not applied. {cause}", code="successor_creation_failed")
        for steer in self._queued:
            given = self._named(steer) | {"input": orjson.loads(steer.input)}
            self._tell("failed", _failure(given, error))
        self.clear()

    def clear(self) -> None:
        self._service.buffer(-sum(len(steer.input) for steer in self._queued))
        self._queued.clear()

    def _named(self, steer: _Steer) -> Json:
        return {"id": steer.id, "previous_response_id": self.events.response_id}

    def _tell(self, outcome: str, fields: Json) -> None:
        self.events.emit(f"response.steer.{outcome}", fields)
        self._notify(self.events.flush())


def check(body: Json) -> None:
    try:
        event = _only(Fields(body), "type", "previous_response_id", "input")
        event.text("previous_response_id", None)
        if not isinstance(event.need("input"), str):
            if not event.array("input"):
                raise event.bad("input", "must hold at least one message")
            for message in event.children("input"):
                _check_message(message)
    except BadRequest as error:
        raise BadRequest(error.message, code="invalid_input") from None


def refusal(events: Events, body: Json, error: DroverError) -> bytes:
    """The answer to a steer that was never accepted, and so has no id."""
    given = {name: body.get(name, "") for name in ("previous_response_id", "input")}
    events.emit("response.steer.failed", _failure(given, error))
    return events.flush()


def required_input(output: list[Json]) -> list[Json]:
    """A stub for each result that the client owes after this output."""
    stubs = []
    for item in output:
        if "call_id" not in item or item["status"] != "completed":
            continue
        stub = {"type": f"{item['type']}_output", "call_id": item["call_id"]}
        if item["type"] == "function_call":
            stub["name"] = item["name"]
        elif item["type"] == "tool_search_call":
            stub |= {"type": "tool_search_output", "execution": "client"}
        stubs.append(stub)
    return stubs


def _check_message(message: Fields) -> None:
    message.choice("type", ("message",), "message")
    message.choice("role", ("user",))
    if not isinstance(_only(message, "type", "role", "content").need("content"), str):
        for part in message.children("content"):
            if part.choice("type", _PARTS) == "input_text":
                part.text("text", None)


def _only(fields: Fields, *allowed: str) -> Fields:
    for name in fields.values:
        if name in fields and name not in allowed:
            raise fields.bad(name[:80], f"can't be in a steer, which takes {', '.join(allowed)}")
    return fields


def _failure(steer: Json, error: DroverError) -> Json:
    why = {"type": "invalid_request_error", "code": error.code, "message": error.message}
    return {"steer": steer, "error": why}
