"""The settings that /api/chat and /api/generate share, in OpenAI's form."""

from collections.abc import Callable
from dataclasses import replace

from serve_app.api.body import Json
from serve_app.api.generation.base import Generation
from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Parsed, Renderer
from serve_app.api.request.stages import AdmittedRequest
from serve_app.config.ingress import IngressConfig

SHARED = frozenset({"model", "stream", "format", "options", "think", "logprobs", "top_logprobs"})
_SAME = (
    *("seed", "temperature", "top_k", "top_p", "min_p", "typical_p", "repeat_last_n", "stop"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
)


def read_settings(fields: Fields) -> Json:
    options = fields.child("options")
    options.ignore_all_but(*_SAME, "num_predict", "num_ctx")
    options.integer("num_ctx", -1)
    settings = {name: options.get(name) for name in _SAME}
    settings |= {name: fields.get(name) for name in ("logprobs", "top_logprobs")}
    # Ollama takes 0 and less for no limit.
    if (limit := options.integer("num_predict", -(2**63)) or 0) > 0:
        settings["max_tokens"] = limit
    if isinstance(fields.get("format"), dict):
        settings["json_schema"] = fields.get("format")
    elif fields.choice("format", ("json",), ""):
        settings["json_schema"] = {}
    if isinstance(fields.get("think"), str):
        settings["reasoning_effort"] = fields.text("think")
        settings["chat_template_kwargs"] = {"enable_thinking": True}
    elif "think" in fields:
        settings["chat_template_kwargs"] = {"enable_thinking": fields.flag("think")}
    return settings


def parsed_chat(
    fields: Fields, given: Json, config: IngressConfig, renderer: Callable[[Generation], Renderer]
) -> Parsed:
    """`given` has the chat's messages and tools."""
    chat = ChatRequest.parse(fields.derived(read_settings(fields) | given), config)
    chat = replace(chat, drops_history=fields.flag("truncate", True))

    async def prepare(request: AdmittedRequest) -> Generation:
        note_context(fields, request)
        return await chat.prepare(request)

    return Parsed(prepare, renderer, fields.flag("stream", True))


def note_context(fields: Fields, request: AdmittedRequest) -> None:
    """A model has one context for all of its clients. Asking for less does no harm."""
    options = fields.child("options")
    if (options.get("num_ctx") or 0) > request.facts.context:
        options.ignore("num_ctx")


def with_images(holder: Fields, text: str, most: int) -> str | list[Json]:
    # Ollama's images name no type, and the engine goes by their bytes.
    urls = [
        image if image.startswith("data:") else f"data:image/png;base64,{image}"
        for image in holder.texts("images", most)
    ]
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [*parts, {"type": "text", "text": text}] if parts else text
