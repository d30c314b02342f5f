"""/v1/embeddings and /v1/rerank."""

import base64
import math
import struct

from serve_app.api.http.body import Json
from serve_app.api.job import Job, Order
from serve_app.api.parsing.fields import INT_MAX, Fields

_TRUNCATION = dict.fromkeys(
    ("truncate", "truncate_prompt_tokens", "max_tokens_per_doc", "max_chunks_per_doc"),
    "shorten or split the texts yourself",
)
_EMBED = frozenset({"model", "input", "dimensions", "encoding_format", "embd_normalize"})
_RERANK = frozenset({"model", "query", "documents", "top_n", "top_k", "return_documents"})


async def embed(job: Job, body: Json) -> Json:
    job.choose(body, "embed")
    fields = Fields(body)
    fields.screen(_EMBED, _TRUNCATION)
    request: Json = {"input": _inputs(fields, job.config.limits.max_inputs)}
    if (norm := fields.integer("embd_normalize", -1, INT_MAX)) is not None:
        request["embd_normalize"] = norm
    dimensions = fields.integer("dimensions", 1)
    if dimensions and norm not in (None, 2):
        raise fields.bad("dimensions", "can't be combined with 'embd_normalize'")
    packed = fields.choice("encoding_format", ("float", "base64"), "float") == "base64"

    reply = await _run(job, "/v1/embeddings", request, len(request["input"]))
    data = []
    for item in sorted(reply["data"], key=lambda item: item["index"]):
        vector = item["embedding"]
        if dimensions:
            if dimensions > len(vector):
                raise fields.bad("dimensions", f"is more than this model's {len(vector)}")
            vector = _unit(vector[:dimensions])
        if packed:
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        data.append({"object": "embedding", "index": item["index"], "embedding": vector})
    return {"object": "list", "model": job.name, "data": data, "usage": _usage(job, reply)}


async def rerank(job: Job, body: Json) -> Json:
    job.choose(body, "rerank")
    fields = Fields(body)
    fields.screen(_RERANK, _TRUNCATION | {"rank_fields": "send each document as one text"})
    query = fields.text("query", None)
    documents = _documents(fields, job.config.limits.max_inputs)
    top_n = fields.integer("top_n", 1) or fields.integer("top_k", 1)
    with_text = fields.flag("return_documents")

    request = {"query": query, "documents": documents}
    reply = await _run(job, "/v1/rerank", request, len(documents))
    results = []
    for item in sorted(reply["results"], key=lambda item: -item["relevance_score"])[:top_n]:
        results.append({"index": item["index"], "relevance_score": item["relevance_score"]})
        if with_text:
            results[-1]["document"] = {"text": documents[item["index"]]}
    return {"object": "list", "model": job.name, "results": results, "usage": _usage(job, reply)}


async def _run(job: Job, path: str, request: Json, inputs: int) -> Json:
    facts = await job.start()
    reply: Json = await job.fetch(Order(path, request, min(inputs, facts.slots)))
    return reply


def _usage(job: Job, reply: Json) -> Json:
    tokens = job.record.prompt_tokens = reply.get("usage", {}).get("prompt_tokens", 0)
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


def _unit(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [value / length for value in vector]
