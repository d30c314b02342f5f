"""Server-sent events, in and out."""

from collections.abc import Iterable

import orjson

from serve_app.api.body import Json

DONE = b"data: [DONE]\n\n"
COMMENT = b": keep-alive\n\n"


class EventParser:
    """The data of each event in a stream that is cut at arbitrary places."""

    __slots__ = ("_rest",)

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        text = self._rest + chunk
        held = b""
        if 13 in text:
            # A CR at the end may be half of a CRLF.
            text, held = (text[:-1], b"\r") if text[-1] == 13 else (text, b"")
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        blocks = text.split(b"\n\n")
        self._rest = blocks.pop() + held
        found = []
        for block in blocks:
            if block.startswith(b"data: ") and 10 not in block:
                found.append(block[6:])
            elif lines := [line[5:] for line in block.split(b"\n") if line.startswith(b"data:")]:
                found.append(b"\n".join(line.removeprefix(b" ") for line in lines))
        return found


def data_events(events: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % orjson.dumps(event) for event in events])


def named_events(events: Iterable[Json]) -> bytes:
    return b"".join(
        [b"event: %b\ndata: %b\n\n" % (e["type"].encode(), orjson.dumps(e)) for e in events]
    )
