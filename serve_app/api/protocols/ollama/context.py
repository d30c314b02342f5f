"""The `context` of /api/generate: numbers that a client sends back to continue a conversation.

Ollama's are tokens. These are the messages' JSON, three bytes to a number, so any replica of any
model can read them.
"""

import orjson

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields

_VERSION_1 = 0x7FD00001
"""It comes first. No model has so many tokens."""


def packed(messages: list[Json]) -> list[int]:
    data = orjson.dumps([[message["role"], message["content"]] for message in messages])
    data += b" " * (-len(data) % 3)
    return [_VERSION_1, *(int.from_bytes(data[n : n + 3]) for n in range(0, len(data), 3))]


def unpacked(fields: Fields) -> list[Json]:
    if not (numbers := fields.array("context")):
        return []
    try:
        if numbers[0] == _VERSION_1:
            turns = orjson.loads(b"".join(int.to_bytes(number, 3) for number in numbers[1:]))
            return [{"role": role, "content": f"{text:s}"} for role, text in turns]
    except (TypeError, ValueError, OverflowError):
        pass
    raise fields.bad("context", "is not from a reply of this server; leave it out to start afresh")
