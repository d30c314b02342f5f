"""/api/embed, and the older /api/embeddings."""

from serve_app.api.body import Json
from serve_app.api.generation.encoding import encode, shortened
from serve_app.api.generation.truncation import Cut
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocols.ollama.renderer import nanoseconds
from serve_app.api.request.stages import ApiRequest, ResolvedRequest


async def embed(request: ApiRequest, body: Json) -> Json:
    resolved, fields = request.resolve(body, "embed"), Fields(body, ignored=request.ignored)
    fields.ignore_all_but("model", "input", "truncate", "dimensions")
    texts = fields.texts("input", request.config.limits.max_inputs) if fields.get("input") else []
    dimensions = fields.integer("dimensions", 0)
    vectors = await _vectors(resolved, texts, fields.flag("truncate", True))
    return {
        "model": resolved.name,
        "embeddings": [
            shortened(vector, dimensions) if dimensions else vector for vector in vectors
        ],
        "total_duration": nanoseconds(request.elapsed()),
        "load_duration": nanoseconds(request.record.queued_s),
        "prompt_eval_count": request.record.prompt_tokens,
    }


async def embed_one(request: ApiRequest, body: Json) -> Json:
    resolved, fields = request.resolve(body, "embed"), Fields(body, ignored=request.ignored)
    fields.ignore_all_but("model", "prompt")
    text = fields.text("prompt")
    return {"embedding": (await _vectors(resolved, [text], True))[0] if text else []}


async def _vectors(request: ResolvedRequest, texts: list[str], truncate: bool) -> list[list[float]]:
    # Indexers send empty chunks, which Ollama embeds and the engine may refuse.
    asked = {"input": [text or " " for text in texts]}
    found = await encode(await request.admit(), "/v1/embeddings", asked, Cut(truncate))
    return [item["embedding"] for item in found]
