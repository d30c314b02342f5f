"""Embeddings and rerank scores, asked for in pieces."""

from serve_app.api.body import Json
from serve_app.api.request.stages import AdmittedRequest, EngineRequest

PIECE = 128
"""Texts in one call. The engine finishes a call that it can't stream, even if its client left."""
_FIELDS = {"/v1/embeddings": ("input", "data"), "/v1/rerank": ("documents", "results")}


async def encode(request: AdmittedRequest, path: str, body: Json) -> list[Json]:
    """The engine's result for each text, in order. Their tokens go into the request's record."""
    inputs, outputs = _FIELDS[path]
    slots, size = request.facts.slots, max(PIECE, 4 * request.facts.slots)
    results = []
    for start in range(0, len(body[inputs]), size):
        piece = body[inputs][start : start + size]
        call = EngineRequest(path, body | {inputs: piece}, min(len(piece), slots))
        reply = await request.fetch(call)
        request.record.prompt_tokens += reply.get("usage", {}).get("prompt_tokens", 0)
        results += [item | {"index": start + item["index"]} for item in reply[outputs]]
    return sorted(results, key=lambda item: item["index"])
