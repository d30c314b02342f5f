"""/runsync: a RunPod job, answered as RunPod answers for a worker that streams."""

from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import aclosing
from functools import partial

from serve_app.api.access.catalog import Catalog
from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import ApiProtocol, InfoRoute, Route, Stream
from serve_app.api.protocols.openai import models
from serve_app.api.request.stages import ApiRequest
from serve_app.compat.runpod.job_input import MODELS, parse_job
from serve_app.errors import BadRequest, DroverError


def protocol(routes: Mapping[str, Route]) -> ApiProtocol:
    """A job runs on one of `routes`."""
    run = Route("/runsync", partial(_run, routes), sdk_paths("/runsync"))
    first, *more = sdk_paths("/run")
    return ApiProtocol((run, InfoRoute(first, _no_queue, ("POST",), tuple(more))), _render_error)


def sdk_paths(path: str) -> tuple[str, ...]:
    """RunPod's SDK puts the endpoint's id after its base URL, which usually ends in /v2."""
    return f"/{{endpoint}}{path}", f"/v2/{{endpoint}}{path}"


def _no_queue(catalog: Catalog, endpoint: str) -> Json:
    raise BadRequest(
        "No job is kept for later here. Use /runsync, which is the SDK's run_sync().",
        code="not_stored",
    )


async def _run(routes: Mapping[str, Route], request: ApiRequest, body: Json) -> Json:
    refused = {"webhook": "the result is this request's reply"}
    Fields(body, ignored=request.ignored).screen(frozenset({"input"}), refused)
    call = parse_job(body.get("input"))
    if call.route == MODELS:
        reply: Json | Stream = models.listing(request.service.catalog(request.key))
    else:
        reply = await routes[call.route].handle(request, call.body)
    output: list[Json | str]
    if isinstance(reply, Stream):
        async with aclosing(reply.chunks) as chunks:
            output = [event async for event in whole_events(chunks)]
    else:
        output = [reply]
    waited_s = request.record.queued_s
    return {
        "id": request.record.request_id,
        "status": "COMPLETED",
        "delayTime": round(1000 * waited_s),
        "executionTime": round(1000 * max(0, request.elapsed() - waited_s)),
        "output": output,
    }


def _render_error(error: DroverError) -> Json:
    return {"status": "FAILED", "error": error.message, "code": error.code}


async def whole_events(chunks: AsyncIterable[bytes]) -> AsyncIterator[str]:
    """A stream's events as text, which RunPod's OpenAI endpoint passes on as it is."""
    rest = b""
    async for chunk in chunks:
        *events, rest = (rest + chunk).split(b"\n\n")
        for event in events:
            if not event.startswith(b":"):
                yield event.decode() + "\n\n"
