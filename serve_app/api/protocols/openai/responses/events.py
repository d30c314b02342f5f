"""The numbered events of one response's stream."""

from serve_app.api.body import Json
from serve_app.api.sse import named_events


class Events:
    def __init__(self, lane: Json | None = None) -> None:
        """`lane` is a WebSocket's `stream_id`, which goes into every event."""
        self.response_id = ""
        """Empty until the response has been announced."""
        self._lane = lane or {}
        self._unsent: list[Json] = []
        self._sequence = 0

    def begin(self, response: Json) -> None:
        self.response_id = response["id"]
        self.emit("response.created", {"response": response})
        self.emit("response.in_progress", {"response": response})

    def emit(self, kind: str, fields: Json) -> None:
        self._unsent.append({"type": kind, "sequence_number": self._sequence} | fields | self._lane)
        self._sequence += 1

    def flush(self) -> bytes:
        events, self._unsent = self._unsent, []
        return named_events(events)
