"""Embeddings and rerank scores, asked for in pieces."""

import math

from serve_app.api.body import Json
from serve_app.api.generation.truncation import Cut, Cutter
from serve_app.api.request.engine_errors import ContextExceeded
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.errors import BadRequest

PIECE = 128
"""Texts in one call. The engine finishes a call that it can't stream, even if its client left."""
_FIELDS = {"/v1/embeddings": ("input", "data"), "/v1/rerank": ("documents", "results")}
# The engine does not say how many tokens a model's own template adds, so these are tried in turn.
_MARGINS = (0, 1, 4, 32, 128, 256)


async def encode(request: AdmittedRequest, path: str, body: Json, cut: Cut) -> list[Json]:
    """The engine's result for each text, in order. Their tokens go into the request's record."""
    inputs, outputs = _FIELDS[path]
    size, results = max(PIECE, 4 * request.facts.slots), []
    for start in range(0, len(body[inputs]), size):
        piece = body | {inputs: body[inputs][start : start + size]}
        reply = await _fetch(request, path, Cutter(request, piece, cut))
        request.record.prompt_tokens += reply.get("usage", {}).get("prompt_tokens", 0)
        results += [item | {"index": start + item["index"]} for item in reply[outputs]]
    return sorted(results, key=lambda item: item["index"])


def shortened(vector: list[float], dimensions: int) -> list[float]:
    """The start of the vector, with a length of 1 again."""
    length = math.hypot(*vector[:dimensions]) or 1.0
    return [value / length for value in vector[:dimensions]]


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
                advice = (
                    " To have inputs cut to fit, send `truncate: true`, or set `truncate: true` "
                    "in the model's config."
                )
                raise BadRequest(error.message + advice * (not truncate), code=error.code) from None
            body = await cutter.within(request.facts.context - margin)
