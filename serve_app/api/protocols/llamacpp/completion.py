"""llama.cpp's own /completion, /infill, /tokenize and /detokenize."""

from functools import partial
from typing import Any

from serve_app.api.generation import prefixes
from serve_app.api.generation.failover import collect, follow
from serve_app.api.generation.text import NativeGeneration, merge_native
from serve_app.api.http.body import Json
from serve_app.api.job import Job, Order
from serve_app.api.parsing import sampling
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.prompts import Prompt, is_prompt, read_prompts
from serve_app.api.protocols.openai.completions import check_infill
from serve_app.api.route import Stream
from serve_app.api.sse import data_events

_FLAGS = ("return_tokens", "post_sampling_probs", "return_progress")
_KNOWN = sampling.KNOWN | {
    *_FLAGS,
    *("prompt", "n_probs", "response_fields", "input_prefix", "input_suffix", "input_extra"),
}
_REFUSED = sampling.REFUSED | {
    **dict.fromkeys(("image_data", "multimodal_data"), "send images to /v1/chat/completions"),
    "logprobs": "use 'n_probs'",
}


async def completion(job: Job, body: Json) -> Json | Stream:
    job.choose(body, "generate")
    fields = Fields(body)
    prompt, *more = read_prompts(fields, job.config.limits.max_inputs)
    if more:
        raise fields.bad("prompt", "must be one prompt here; /v1/completions takes several")
    return await _generate(job, fields, "/completion", {"prompt": prompt}, prompt)


async def infill(job: Job, body: Json) -> Json | Stream:
    job.choose(body, "generate")
    fields = Fields(body)
    given: Json = {name: fields.text(name, None) for name in ("input_prefix", "input_suffix")}
    given["prompt"] = fields.text("prompt")
    given["input_extra"] = [
        {"text": chunk.text("text", None), "filename": chunk.text("filename", "tmp")}
        for chunk in fields.children("input_extra", job.config.limits.max_inputs)
    ]
    # The engine puts the extra files first.
    opening = "".join(chunk["text"] for chunk in given["input_extra"]) + given["input_prefix"]
    return await _generate(job, fields, "/infill", given, opening)


async def tokenize(job: Job, body: Json) -> Json:
    job.choose(body, None)
    fields = Fields(body)
    if not is_prompt(content := fields.need("content")):
        raise fields.bad("content", "must be a string")
    names = ("add_special", "parse_special", "with_pieces")
    flags = {name: fields.flag(name) for name in names if name in fields}
    facts = await job.start()
    if isinstance(content, list):
        sampling.check_tokens(content, facts, "content")
    reply: Json = await job.fetch(Order("/tokenize", {"content": content} | flags, 0))
    return reply


async def detokenize(job: Job, body: Json) -> Json:
    job.choose(body, None)
    fields = Fields(body)
    fields.need("tokens")
    tokens = fields.array("tokens")
    if not all(type(token) is int for token in tokens):
        raise fields.bad("tokens", "must be an array of whole numbers")
    sampling.check_tokens(tokens, await job.start(), "tokens")
    reply: Json = await job.fetch(Order("/detokenize", {"tokens": tokens}, 0))
    return reply


async def _generate(
    job: Job, fields: Fields, path: str, given: Json, opening: Prompt
) -> Json | Stream:
    fields.screen(_KNOWN, _REFUSED)
    # Editors send a limit of 0 to have a prompt cached.
    request = sampling.read_sampling(fields, least_tokens=0) | given
    request |= {name: fields.flag(name) for name in _FLAGS if name in fields}
    if top := fields.integer("n_probs", 0, sampling.MAX_LOGPROBS):
        request["n_probs"] = top
    if "n" in request:
        raise fields.unsupported("n", "use /v1/completions for several choices")
    stream, timings = fields.flag("stream"), fields.flag("timings_per_token")
    wanted, cache_key = fields.texts("response_fields", 64), fields.text("prompt_cache_key")

    facts = await job.start()
    if path == "/infill":
        check_infill(job, None)
    elif isinstance(opening, list):
        sampling.check_tokens(opening, facts, "prompt")
    sampling.fit_sampling(request, job.model.config, facts)
    order = Order(path, request, 1, prefixes.of_text(opening).keyed(cache_key))
    make = partial(NativeGeneration, job, order, timings)

    def encode(events: list[Json]) -> bytes:
        return data_events([_picked(event, wanted) for event in events])

    if stream:
        return Stream(follow(make(), encode, bytes))
    _, events = await collect(make)
    return _picked(merge_native(events), wanted)


def _picked(reply: Json, paths: list[str]) -> Json:
    """As in llama.cpp, the choice applies to a whole reply and to a stream's last event."""
    if not (paths and reply.get("stop")):
        return reply
    picked = {}
    for path in paths:
        value: Any = reply
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            picked[path] = value
    return picked
