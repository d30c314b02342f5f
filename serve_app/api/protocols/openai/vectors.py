"""/v1/embeddings, /v1/rerank and /v2/rerank."""

import base64
import math
import struct

from serve_app.api.body import Json
from serve_app.api.generation.encoding import encode, shortened
from serve_app.api.generation.truncation import Cut
from serve_app.api.parsing.fields import INT_MAX, Fields
from serve_app.api.request.stages import ApiRequest
from serve_app.config.model import ModelConfig

_CUTTING = {"truncate", "truncation", "truncate_prompt_tokens", "truncation_direction"}
_EMBED = frozenset({"model", "input", "dimensions", "encoding_format", "embd_normalize", *_CUTTING})
_RERANK = frozenset(
    {"model", "query", "documents", "top_n", "top_k", "return_documents", "max_tokens_per_doc"}
    | _CUTTING
)
_GIVE_PROBABILITIES = ("qwen3", "qwen3vl")
_CANNOT_RERANK = {
    "rank_fields": "send each document as one text",
    "max_chunks_per_doc": "split the documents yourself, or send 'truncate'",
}


async def embed(request: ApiRequest, body: Json) -> Json:
    resolved = request.resolve(body, "embed")
    fields = Fields(body, ignored=request.ignored)
    fields.screen(_EMBED, {})
    cut = _cut(fields, resolved.model.config)
    asked: Json = {"input": _inputs(fields, request.config.limits.max_inputs)}
    if (norm := fields.integer("embd_normalize", -1, INT_MAX)) is not None:
        asked["embd_normalize"] = norm
    dimensions = fields.integer("dimensions", 1)
    if dimensions and norm not in (None, 2):
        raise fields.bad("dimensions", "can't be combined with 'embd_normalize'")
    packed = fields.choice("encoding_format", ("float", "base64"), "float") == "base64"

    data = []
    for item in await encode(await resolved.admit(), "/v1/embeddings", asked, cut):
        vector = item["embedding"]
        if dimensions:
            if dimensions > len(vector):
                raise fields.bad("dimensions", f"is more than this model's {len(vector)}")
            vector = shortened(vector, dimensions)
        if packed:
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        data.append({"object": "embedding", "index": item["index"], "embedding": vector})
    return {"object": "list", "model": resolved.name, "data": data, "usage": _usage(request)}


async def rerank(request: ApiRequest, body: Json, *, from_0_to_1: bool = False) -> Json:
    resolved = request.resolve(body, "rerank")
    fields = Fields(body, ignored=request.ignored)
    fields.screen(_RERANK, _CANNOT_RERANK)
    cut = _cut(fields, resolved.model.config)
    query = fields.text("query", None)
    documents = _documents(fields, request.config.limits.max_inputs)
    top_n = fields.integer("top_n", 1) or fields.integer("top_k", 1)
    with_text = fields.flag("return_documents")

    asked = {"query": query, "documents": documents}
    scored = await encode(admitted := await resolved.admit(), "/v1/rerank", asked, cut)
    squash = from_0_to_1 and admitted.facts.architecture not in _GIVE_PROBABILITIES
    results = []
    for item in sorted(scored, key=lambda item: -item["relevance_score"])[:top_n]:
        score = item["relevance_score"]
        # This is the logistic function, in a form that can't overflow.
        score = (1 + math.tanh(score / 2)) / 2 if squash else score
        results.append({"index": item["index"], "relevance_score": score})
        if with_text:
            results[-1]["document"] = {"text": documents[item["index"]]}
    return {"object": "list", "model": resolved.name, "results": results, "usage": _usage(request)}


async def rerank_v2(request: ApiRequest, body: Json) -> Json:
    """Cohere's form, which cuts long documents unasked and scores from 0 to 1."""
    reply = await rerank(request, {"truncate": True} | body, from_0_to_1=True)
    return reply | {"id": request.record.request_id}


def _cut(fields: Fields, config: ModelConfig) -> Cut:
    """Servers spell this in many ways, and their clients send all of them."""
    name = "truncation" if "truncation" in fields else "truncate"
    keep_end = fields.text("truncation_direction").lower() == "left"
    if isinstance(given := fields.get(name), str):
        side = fields.derived({name: given.upper()}).choice(name, ("NONE", "START", "END"))
        to_fit, keep_end = side != "NONE", side == "START"
    else:
        to_fit = fields.flag(name, config.truncate)
    most = fields.integer("truncate_prompt_tokens", -1)
    to_fit = to_fit or bool(most)
    most = fields.integer("max_tokens_per_doc", 0) or max(0, most or 0)
    return Cut(to_fit or bool(most), most or None, keep_end)


def _usage(request: ApiRequest) -> Json:
    tokens = request.record.prompt_tokens
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _inputs(fields: Fields, most: int) -> list[str]:
    value = fields.need("input")
    if isinstance(value, list) and any(isinstance(item, int | list) for item in value):
        raise fields.bad(
            "input",
            "holds token arrays, which only the tokenizer that made them can read. Send text. In "
            "LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False)",
        )
    texts = fields.texts("input", most)
    if not texts or not all(texts):
        raise fields.bad("input", "must not be empty, or hold an empty string")
    return texts


def _documents(fields: Fields, most: int) -> list[str]:
    items = fields.array("documents", most)
    texts = [item.get("text") if isinstance(item, dict) else item for item in items]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise fields.bad("documents", "must hold one or more strings, or objects with 'text'")
    return [str(text) for text in texts]
