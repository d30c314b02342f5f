"""Replies as lines of JSON, the last of which has the counts and times."""

from abc import abstractmethod
from datetime import UTC, datetime

import orjson

from serve_app.api.body import Json
from serve_app.api.generation.base import Generation
from serve_app.api.protocol import Renderer
from serve_app.errors import DroverError


def render_error(error: DroverError) -> Json:
    return {"error": error.message}


def heading(model: str) -> Json:
    return {"model": model, "created_at": timestamp(datetime.now(UTC))}


def timestamp(time: datetime) -> str:
    return time.isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


class LineRenderer(Renderer):
    """It takes a chat's events."""

    media_type = "application/x-ndjson"
    keep_alive = b""  # Clients parse every line, even an empty one.

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self._reason = "stop"

    @abstractmethod
    def said(self, events: list[Json]) -> Json:
        """The fields that hold the text of these events."""

    @abstractmethod
    def has_output(self, line: Json) -> bool: ...

    def last(self) -> Json:
        """More fields for the last line."""
        return {}

    def reply(self, events: list[Json]) -> Json:
        return self._line(events) | self._ending()

    def stream(self, events: list[Json]) -> bytes:
        lines = (self._line([event]) for event in events)
        return _written([line for line in lines if self.has_output(line)])

    def stream_end(self) -> bytes:
        return _written([self._line([]) | self._ending()])

    def stream_error(self, error: DroverError) -> bytes:
        return _written([render_error(error)])

    def _line(self, events: list[Json]) -> Json:
        if events and events[-1]["finish_reason"] == "length":
            self._reason = "length"
        line = heading(self.generation.request.name) | self.said(events) | {"done": False}
        scores = [x for e in events if e.get("logprobs") for x in e["logprobs"]["content"]]
        return line | {"logprobs": scores} if scores else line

    def _ending(self) -> Json:
        usage, request = self.generation.usage(), self.generation.request
        timings = self.generation.timings or {}
        return self.last() | {
            "done": True,
            "done_reason": self._reason,
            "total_duration": nanoseconds(request.elapsed()),
            "load_duration": nanoseconds(request.record.queued_s),
            "prompt_eval_count": usage["prompt_tokens"],
            "prompt_eval_duration": nanoseconds(timings.get("prompt_ms", 0) / 1000),
            "eval_count": usage["completion_tokens"],
            "eval_duration": nanoseconds(timings.get("predicted_ms", 0) / 1000),
        }


def joined(events: list[Json], field: str) -> str:
    return "".join(event["delta"].get(field, "") for event in events)


def _written(lines: list[Json]) -> bytes:
    return b"".join(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE) for line in lines)
