"""A chat whose prompt is read into the cache, with no reply."""

from dataclasses import dataclass, replace
from typing import Self

from serve_app.api.body import Json
from serve_app.api.generation.base import Generation
from serve_app.errors import DroverError


@dataclass(eq=False)
class Prewarm(Generation):
    """Its events are those of a chat that ran out of tokens at once."""

    chat: Generation

    @classmethod
    def of(cls, chat: Generation) -> Self:
        # Builds differ on a limit of 0, so one token is asked for and dropped.
        chat.call = replace(chat.call, body=chat.call.body | {"max_tokens": 1})
        return cls(chat.request, chat.call, chat)

    def feed(self, event: Json, out: list[Json]) -> None:
        if usage := event.get("usage"):
            self.report(event, usage | {"completion_tokens": 0})
            self.finish(out)

    def finish(self, out: list[Json]) -> None:
        self.finished = 1
        out.append({"index": 0, "delta": {"role": "assistant"}, "finish_reason": None})
        out.append({"index": 0, "delta": {}, "finish_reason": "length"})

    def insert(self, text: str, out: list[Json]) -> None:
        pass

    def text(self) -> str:
        return ""

    def continued(self) -> Json:
        return {}

    def withheld_call(self, event: Json) -> None:
        return None

    def repair(self, error: DroverError) -> None:
        self.chat.repair(error)
        self.call = self.chat.call
