"""/v1/completions, with fill-in-the-middle and llm-ls's `parameters`."""

from functools import partial

from serve_app.api.generation import prefixes
from serve_app.api.generation.failover import collect
from serve_app.api.generation.text import TextGeneration, merge_text
from serve_app.api.http.body import Json
from serve_app.api.job import Job, Order
from serve_app.api.parsing import sampling
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.prompts import Prompt, read_prompts
from serve_app.api.protocols.openai import chunks
from serve_app.api.route import Stream
from serve_app.errors import BadRequest

_KNOWN = sampling.KNOWN | {"prompt", "suffix", "echo", "logprobs", "best_of", "parameters"}
_PARAMETERS = {"stop_tokens": "stop", "stop_sequences": "stop", "return_full_text": "echo"}


async def handle(job: Job, body: Json) -> Json | Stream:
    job.choose(body, "generate")
    fields = _with_parameters(Fields(body))
    fields.screen(_KNOWN, sampling.REFUSED)
    stream, with_usage = fields.flag("stream"), chunks.wants_usage(fields)
    echo, suffix, cache_key = (
        fields.flag("echo"),
        fields.text("suffix"),
        fields.text("prompt_cache_key"),
    )
    top = _logprobs(fields, echo)
    request = sampling.read_sampling(fields)
    if fields.integer("best_of", 1) not in (None, 1, request.get("n", 1)):
        raise fields.unsupported("best_of", "use 'n' with 'logprobs', and choose yourself")
    if top is not None:
        request["n_probs"] = max(1, top)
    most = job.config.limits.max_inputs // request.get("n", 1)
    prompts = [fields.text("prompt")] if suffix else read_prompts(fields, max(1, most))

    facts = await job.start()
    sampling.fit_sampling(request, job.model.config, facts)
    for prompt in prompts:
        if isinstance(prompt, list):
            sampling.check_tokens(prompt, facts, "prompt")
    if suffix:
        check_infill(job, "suffix")
        path, given = "/infill", {"input_prefix": prompts[0], "input_suffix": suffix}
    else:
        path, given = "/v1/completions", {"prompt": prompts if len(prompts) > 1 else prompts[0]}
    slots = min(facts.slots, len(prompts) * request.get("n", 1))
    order = Order(path, request | given, slots, prefixes.of_text(prompts[0]).keyed(cache_key))
    needs_text = echo or top is not None
    texts = [await _as_text(job, prompt) if needs_text else "" for prompt in prompts]
    make = partial(TextGeneration, job, order, texts, top, echo)
    if stream:
        return chunks.streamed(make(), "cmpl", "text_completion", with_usage)
    generation, events = await collect(make)
    return chunks.whole(generation, "cmpl", "text_completion", merge_text(events))


def check_infill(job: Job, param: str | None) -> None:
    if not job.facts.infill:
        raise BadRequest(
            f"The model '{job.name}' has no fill-in-the-middle tokens, so it can't use a suffix. "
            "Use a code model that has them.",
            code="infill_not_supported",
            param=param,
        )


def _with_parameters(fields: Fields) -> Fields:
    """llm-ls, and others written for Hugging Face's server, nest their settings."""
    if "parameters" not in fields:
        return fields
    nested = fields.child("parameters")
    values = {_PARAMETERS.get(k, k): v for k, v in nested.values.items() if v is not None}
    if not nested.flag("do_sample", True):
        values["temperature"] = 0
    return Fields(values | {k: v for k, v in fields.values.items() if v is not None})


def _logprobs(fields: Fields, echo: bool) -> int | None:
    if fields.get("logprobs") is False:
        return None
    top = fields.integer("logprobs", 0, sampling.MAX_LOGPROBS)
    if echo and top is not None:
        raise fields.unsupported(
            "echo", "with 'logprobs' it asks for scores of the prompt, which the engine can't give"
        )
    return top


async def _as_text(job: Job, prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if not all(isinstance(item, int) for item in prompt):
        raise BadRequest(
            "With 'echo' or 'logprobs', a prompt can't mix text and tokens.", param="prompt"
        )
    return str((await job.fetch(Order("/detokenize", {"tokens": prompt}, 0)))["content"])
