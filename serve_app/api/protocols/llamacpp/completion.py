"""/completion and /infill."""

import re
from dataclasses import dataclass
from typing import Any

from serve_app.api.body import Json
from serve_app.api.generation import prompt_size
from serve_app.api.generation.text import NativeGeneration, check_infill
from serve_app.api.parsing import sampling
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.prompts import Prompt, read_prompts
from serve_app.api.protocol import Parsed, Renderer
from serve_app.api.request import prefixes
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.api.sse import data_events
from serve_app.config.ingress import IngressConfig

_FLAGS = ("return_tokens", "post_sampling_probs", "return_progress")
_KNOWN = sampling.KNOWN | {
    *_FLAGS,
    *("prompt", "n_probs", "response_fields", "input_prefix", "input_suffix", "input_extra"),
}
_REFUSED = sampling.REFUSED | {
    **dict.fromkeys(("image_data", "multimodal_data"), "send images to /v1/chat/completions"),
    "logprobs": "use 'n_probs'",
}


def parse_completion(fields: Fields, config: IngressConfig) -> Parsed:
    prompt, *more = read_prompts(fields, config.limits.max_inputs)
    if more:
        raise fields.bad("prompt", "must be one prompt here; /v1/completions takes several")
    return _parse(fields, "/completion", {"prompt": prompt}, prompt)


def parse_infill(fields: Fields, config: IngressConfig) -> Parsed:
    given: Json = {name: fields.text(name, None) for name in ("input_prefix", "input_suffix")}
    given["prompt"] = fields.text("prompt")
    given["input_extra"] = [
        {"text": chunk.text("text", None), "filename": chunk.text("filename", "tmp")}
        for chunk in fields.children("input_extra", config.limits.max_inputs)
    ]
    # The engine puts the extra files first.
    opening = "".join(chunk["text"] for chunk in given["input_extra"]) + given["input_prefix"]
    return _parse(fields, "/infill", given, opening)


def _parse(fields: Fields, path: str, given: Json, opening: Prompt) -> Parsed:
    """`opening` is the start of the prompt, by which the router finds its cache."""
    fields.screen(_KNOWN, _REFUSED)
    # Editors send a limit of 0 to have a prompt cached.
    settings = sampling.read_sampling(fields, least_tokens=0) | given
    settings |= {name: fields.flag(name) for name in _FLAGS if name in fields}
    if top := fields.integer("n_probs", 0, sampling.MAX_LOGPROBS):
        settings["n_probs"] = top
    if "n" in settings:
        raise fields.unsupported("n", "use /v1/completions for several choices")
    stream, timings = fields.flag("stream"), fields.flag("timings_per_token")
    wanted, cache_key = fields.texts("response_fields", 64), fields.text("prompt_cache_key")

    async def prepare(request: AdmittedRequest) -> NativeGeneration:
        body = sampling.fitted(settings, request)
        if path == "/infill":
            check_infill(request, None)
        body |= prompt_size.fitted_text(request, given)
        sampling.check_tokens(opening, request.facts, "prompt")
        digests = prefixes.of_text(opening).keyed(cache_key)
        call = EngineRequest(path, body, 1, digests)
        return NativeGeneration(request, call, timings)

    renderer = NativeRenderer(wanted, fields.flag("return_tokens"), settings.get("n_indent", 0))
    return Parsed(prepare, lambda _: renderer, stream)


@dataclass(frozen=True)
class NativeRenderer(Renderer):
    response_fields: list[str]
    return_tokens: bool
    n_indent: int

    def reply(self, events: list[Json]) -> Json:
        reply: Json = events[-1] | {
            "content": "".join(event.get("content", "") for event in events)
        }
        if self.n_indent and reply.get("stop_type") == "limit":
            reply["content"] = _before_dedent(reply["content"], self.n_indent)
        if "generation_settings" in reply:
            # The engine echoes how Drover asked, and Drover always streams from it.
            reply["generation_settings"] |= {"stream": False, "timings_per_token": False}
        generated = [event for event in events if "prompt_progress" not in event]
        for name in ("completion_probabilities", *["tokens"] * self.return_tokens):
            if items := [item for event in generated for item in event.get(name, ())]:
                reply[name] = items
        return _picked(reply, self.response_fields)

    def stream(self, events: list[Json]) -> bytes:
        return data_events([_picked(event, self.response_fields) for event in events])


def _before_dedent(text: str, n_indent: int) -> str:
    """The engine streams the line that `n_indent` stops at, but cuts it from a whole reply."""
    starts = re.finditer(r"\n([ \t]*)(?=[^ \t])", text)
    return next((text[: start.end()] for start in starts if len(start[1]) < n_indent), text)


def _picked(reply: Json, paths: list[str]) -> Json:
    """As in llama.cpp, `response_fields` applies to a whole reply and to a stream's last event."""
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
