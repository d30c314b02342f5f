"""What surrounds the choices of a chat or text completion: id, model and usage."""

import secrets
import time
from abc import abstractmethod

import orjson

from serve_app.api.body import Json
from serve_app.api.generation.base import Generation
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Renderer
from serve_app.api.sse import DONE, data_events

_CLOSING = b"]}\n\n"


def wants_usage(fields: Fields) -> bool:
    return fields.child("stream_options").flag("include_usage")


class ChunkRenderer(Renderer):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, *, with_usage: bool) -> None:
        self._generation = generation
        self._with_usage = with_usage
        self._shared: Json = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": generation.request.name,
            "system_fingerprint": generation.request.facts.build,
        }
        # Every chunk begins with the same bytes, so they are encoded once.
        shared = self._shared | ({"usage": None} if with_usage else {})
        self._opening = b"data: " + orjson.dumps(shared)[:-1] + b',"choices":['

    @abstractmethod
    def merge(self, events: list[Json]) -> list[Json]:
        """The choices of a whole reply."""

    def reply(self, events: list[Json]) -> Json:
        return self._with_totals(self.merge(events)) | {"object": self.whole_object}

    def stream(self, events: list[Json]) -> bytes:
        return self._opening + (_CLOSING + self._opening).join(map(orjson.dumps, events)) + _CLOSING

    def stream_end(self) -> bytes:
        return data_events([self._with_totals([])] if self._with_usage else []) + DONE

    def _with_totals(self, choices: list[Json]) -> Json:
        reply = self._shared | {"choices": choices, "usage": self._generation.usage()}
        return reply | ({"timings": self._generation.timings} if self._generation.timings else {})
