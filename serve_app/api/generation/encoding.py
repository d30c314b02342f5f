"""Embeddings and rerank scores, asked for in pieces."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from serve_app.api.body import Json
from serve_app.api.generation import prompt_size
from serve_app.api.generation.truncation import Cut, Cutter
from serve_app.api.request.engine_errors import ContextExceeded
from serve_app.api.request.retry import RetryPolicy
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.errors import BadRequest

# The engine finishes a piece once it has begun, whoever waits and even if its client has left.
MOST_TEXTS = 128
CPU_CHARACTERS = 4096
GPU_CHARACTERS = 131072
_PIECES_PER_REPLICA = 2
"""One runs, and one waits so that the engine never does."""
_FIELDS = {"/v1/embeddings": ("input", "data"), "/v1/rerank": ("documents", "results")}
# The engine does not say how many tokens a model's own template adds, so these are tried in turn.
_MARGINS = (0, 1, 4, 32, 128, 256)
_ADVICE = (
    " To have inputs cut to fit, send `truncate: true`, or set `truncate: true` "
    "in the model's config."
)


async def encode(request: AdmittedRequest, path: str, body: Json, cut: Cut) -> list[Json]:
    """The engine's result for each text, in order. Their tokens go into the request's record."""
    return await request.on_one_revision(lambda pinned: _encode(pinned, path, body, cut))


async def _encode(request: AdmittedRequest, path: str, body: Json, cut: Cut) -> list[Json]:
    inputs, outputs = _FIELDS[path]
    body = _within_size(request, body, inputs, cut)
    record, texts = request.record, body[inputs]
    budget = GPU_CHARACTERS if request.model.config.gpus else CPU_CHARACTERS
    spans = pieces(
        [len(text) + len(body.get("query", "")) for text in texts], budget, request.facts.slots
    )
    results: list[Json] = []

    async def run(span: range) -> None:
        # Pieces wait for each other and are lost together, so each has its own time and retries.
        own = replace(record, queued_s=0.0, failovers=0) if span.start else record
        wait_s = request.model.config.queue_timeout_s
        retries = RetryPolicy(request.model, own, wait_s) if span.start else request.retries
        part = replace(request, record=own, retries=retries)
        piece = body | {inputs: texts[span.start : span.stop]}
        reply = await _fetch(part, path, Cutter(part, piece, cut))
        record.prompt_tokens += reply.get("usage", {}).get("prompt_tokens", 0)
        record.failovers = max(record.failovers, own.failovers)
        results.extend(item | {"index": span.start + item["index"]} for item in reply[outputs])

    running: set[asyncio.Task[None]] = set()
    try:
        while True:
            while len(running) < _most_at_once(request) and (span := next(spans, None)):
                running.add(asyncio.create_task(run(span)))
            if not running:
                return sorted(results, key=lambda item: item["index"])
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            running -= done
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


def pieces(sizes: Sequence[int], budget: int, slots: int) -> Iterator[range]:
    """Runs of texts that each reach the budget. The engine takes `slots` texts at a time."""
    start = total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        full = (end - start) % slots == 0 and (total >= budget or end - start >= MOST_TEXTS)
        if full or end == len(sizes):
            yield range(start, end)
            start, total = end, 0


def _most_at_once(request: AdmittedRequest) -> int:
    """Enough pieces for every replica, less those that other requests supply."""
    name, service = request.model.name, request.service
    replicas = next((m.replicas for m in service.backend.models() if m.name == name), 1)
    return max(1, _PIECES_PER_REPLICA * replicas - (len(service.queue(name)) - 1))


def shortened(vector: list[float], dimensions: int) -> list[float]:
    """The start of the vector, with a length of 1 again."""
    length = math.hypot(*vector[:dimensions]) or 1.0
    return [value / length for value in vector[:dimensions]]


def _within_size(request: AdmittedRequest, body: Json, inputs: str, cut: Cut) -> Json:
    """Refuses or shortens the texts that are too long to be worth tokenising."""

    def kept(text: str) -> str:
        if cut.to_fit:
            return prompt_size.shortened(text, request.facts.context, keep_end=cut.keep_end)
        prompt_size.check_text(request, text, _ADVICE)
        return text

    query = {"query": kept(body["query"])} if "query" in body else {}
    return body | query | {inputs: list(map(kept, body[inputs]))}


async def _fetch(request: AdmittedRequest, path: str, cutter: Cutter) -> Json:
    truncate = cutter.cut.to_fit
    # Most texts fit, so nothing is tokenised until the engine has refused one.
    body, margins = await cutter.as_asked(), iter(_MARGINS if truncate else ())
    slots = min(len(body[_FIELDS[path][0]]), request.facts.slots)
    while True:
        try:
            return await request.fetch(EngineRequest(path, body, slots))
        except ContextExceeded as error:
            if (margin := next(margins, None)) is None:
                raise BadRequest(
                    error.message + _ADVICE * (not truncate), code=error.code
                ) from None
            body = await cutter.within(request.facts.context - margin)
