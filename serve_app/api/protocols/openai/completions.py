"""/v1/completions, with fill-in-the-middle and llm-ls's `parameters`."""

from functools import partial

from serve_app.api.body import Json
from serve_app.api.generation import prompt_size
from serve_app.api.generation.text import TextGeneration, merge_text, text_route
from serve_app.api.parsing import sampling
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.prompts import Prompt, read_prompts
from serve_app.api.protocol import Parsed
from serve_app.api.protocols.openai.chunks import ChunkRenderer, wants_usage
from serve_app.api.request import prefixes
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest

_KNOWN = sampling.KNOWN | {"prompt", "suffix", "echo", "logprobs", "best_of", "parameters"}
_PARAMETERS = {"stop_tokens": "stop", "stop_sequences": "stop", "return_full_text": "echo"}


class TextRenderer(ChunkRenderer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def merge(self, events: list[Json]) -> list[Json]:
        return merge_text(events)


def parse(fields: Fields, config: IngressConfig) -> Parsed:
    fields = _with_parameters(fields)
    fields.screen(_KNOWN, sampling.REFUSED)
    stream, renderer = fields.flag("stream"), partial(TextRenderer, with_usage=wants_usage(fields))
    echo, suffix = fields.flag("echo"), fields.text("suffix")
    cache_key, top = fields.text("prompt_cache_key"), _logprobs(fields, echo)
    settings = sampling.read_sampling(fields)
    choices = settings.get("n", 1)
    if fields.integer("best_of", 1) not in (None, 1, choices):
        raise fields.unsupported("best_of", "use 'n' with 'logprobs', and choose yourself")
    if top is not None:
        settings["n_probs"] = max(1, top)
    most = max(1, config.limits.max_inputs // choices)
    prompts = [fields.text("prompt")] if suffix else read_prompts(fields, most)

    async def prepare(request: AdmittedRequest) -> TextGeneration:
        body = sampling.fitted(settings, request)
        for prompt in prompts:
            sampling.check_tokens(prompt, request.facts, "prompt")
        path, given = text_route(request, prompts if len(prompts) > 1 else prompts[0], suffix)
        given = prompt_size.fitted_text(request, given)
        slots = min(request.facts.slots, len(prompts) * choices)
        call = EngineRequest(
            path, body | given, slots, prefixes.of_text(prompts[0]).keyed(cache_key)
        )
        needs_text = echo or top is not None
        texts = [await _as_text(request, prompt) if needs_text else "" for prompt in prompts]
        return TextGeneration(request, call, texts, top, echo)

    return Parsed(prepare, renderer, stream)


def _with_parameters(fields: Fields) -> Fields:
    """llm-ls, and others written for Hugging Face's server, nest their settings."""
    if "parameters" not in fields:
        return fields
    nested = fields.child("parameters")
    values = {_PARAMETERS.get(k, k): v for k, v in nested.values.items() if v is not None}
    if not nested.flag("do_sample", True):
        values["temperature"] = 0
    return fields.derived(values | {k: v for k, v in fields.values.items() if v is not None})


def _logprobs(fields: Fields, echo: bool) -> int | None:
    if fields.get("logprobs") is False:
        return None
    top = fields.integer("logprobs", 0, sampling.MAX_LOGPROBS)
    if echo and top is not None:
        raise fields.unsupported(
            "echo", "with 'logprobs' it asks for scores of the prompt, which the engine can't give"
        )
    return top


async def _as_text(request: AdmittedRequest, prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    if not all(isinstance(item, int) for item in prompt):
        raise BadRequest(
            "With 'echo' or 'logprobs', a prompt can't mix text and tokens.", param="prompt"
        )
    return str(
        (await request.fetch(EngineRequest("/detokenize", {"tokens": prompt}, 0)))["content"]
    )
