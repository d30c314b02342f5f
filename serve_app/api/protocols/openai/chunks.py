"""What surrounds the choices of a chat or text completion: id, model and usage."""

import secrets
import time

import orjson

from serve_app.api.generation.failover import follow
from serve_app.api.generation.progress import Generation
from serve_app.api.http.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.route import Stream
from serve_app.api.sse import DONE, data_events


def wants_usage(fields: Fields) -> bool:
    return fields.child("stream_options").flag("include_usage")


def whole(generation: Generation, prefix: str, kind: str, choices: list[Json]) -> Json:
    return _shared(generation, prefix, kind) | {"choices": choices} | _totals(generation)


def streamed(generation: Generation, prefix: str, kind: str, with_usage: bool) -> Stream:
    shared = _shared(generation, prefix, kind)
    opening = b"data: " + orjson.dumps(shared)[:-1] + b',"choices":['
    closing = b"]}\n\n"
    between = closing + opening

    def encode(choices: list[Json]) -> bytes:
        return opening + between.join(map(orjson.dumps, choices)) + closing

    def ending() -> bytes:
        totals: list[Json] = [shared | {"choices": []} | _totals(generation)] if with_usage else []
        return data_events(totals) + DONE

    return Stream(follow(generation, encode, ending))


def _shared(generation: Generation, prefix: str, kind: str) -> Json:
    return {
        "id": f"{prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": generation.job.name,
        "system_fingerprint": generation.job.facts.build,
    }


def _totals(generation: Generation) -> Json:
    timings = {"timings": generation.timings} if generation.timings else {}
    return {"usage": generation.usage()} | timings
