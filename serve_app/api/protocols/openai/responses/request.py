"""A Responses request as a chat request, and the routes that take one."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from serve_app.api.access.catalog import Catalog
from serve_app.api.body import Json
from serve_app.api.generation.base import Generation
from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.generation.prewarm import Prewarm
from serve_app.api.parsing import sampling
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Parsed
from serve_app.api.protocols.openai.responses.items import STATELESS, History
from serve_app.api.protocols.openai.responses.renderer import ResponseRenderer
from serve_app.api.protocols.openai.responses.tools import Tools
from serve_app.api.request.stages import AdmittedRequest, ApiRequest
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest

_SAME = sampling.PASSED_ON | {
    *("parallel_tool_calls", "chat_template_kwargs", "reasoning_effort", "moderation")
}
_KNOWN = _SAME | {
    *("input", "instructions", "stream", "max_output_tokens", "tools", "tool_choice", "text"),
    *("reasoning", "include", "top_logprobs", "truncation", "stream_options", "metadata"),
    "prompt_cache_options",
}
_REFUSED = sampling.REFUSED | dict.fromkeys(
    ("previous_response_id", "conversation", "prompt"), STATELESS
)
_LOGPROBS = "message.output_text.logprobs"


@dataclass(frozen=True, slots=True)
class ResponseRequest:
    chat: ChatRequest
    tools: Tools
    repeated: Json
    """The settings that a response repeats."""
    prewarm: bool

    @classmethod
    def parse(cls, fields: Fields, config: IngressConfig) -> Self:
        fields.screen(_KNOWN, _REFUSED)
        sampling.check_one_choice(fields)
        tools = Tools(fields, config.limits.max_inputs)
        history = History(fields, tools, config.limits.max_inputs)
        fields = fields.derived(fields.values | history.settings)
        _note_hints(fields)
        chat = _settings(fields) | tools.as_chat(fields) | {"messages": history.messages}
        parsed = ChatRequest.parse(fields.derived(chat), config)
        truncation = fields.choice("truncation", ("auto", "disabled"), "disabled")
        parsed = replace(parsed, drops_history=truncation == "auto")
        prewarm = fields.child("prompt_cache_options").flag("prewarm")
        return cls(
            parsed,
            tools,
            _repeated(fields) | {"tools": tools.repeated, "truncation": truncation},
            prewarm,
        )

    async def prepare(self, request: AdmittedRequest) -> Generation:
        generation = await self.chat.prepare(request)
        return Prewarm.of(generation) if self.prewarm else generation


def parse(fields: Fields, config: IngressConfig) -> Parsed:
    asked = ResponseRequest.parse(fields, config)
    renderer = partial(ResponseRenderer, settings=asked.repeated, tools=asked.tools)
    return Parsed(asked.prepare, renderer, fields.flag("stream"))


async def count_tokens(request: ApiRequest, body: Json) -> Json:
    resolved = request.resolve(body, "generate")
    asked = ResponseRequest.parse(Fields(body, ignored=request.ignored), request.config)
    generation = await asked.chat.prepare(await resolved.admit())
    tokens = await generation.count_prompt_tokens()
    return {"object": "response.input_tokens", "input_tokens": tokens}


def stored(catalog: Catalog, rest: str) -> Json:
    raise BadRequest(f"Responses are only created and counted: {STATELESS}.", code="not_stored")


def _note_hints(fields: Fields) -> None:
    if (text := fields.child("text")).text("verbosity", "medium") != "medium":
        text.ignore("verbosity")
    if set(fields.texts("include", 64)) - {_LOGPROBS}:
        fields.ignore("include")
    fields.child("reasoning").ignore_all_but("effort")
    fields.child("prompt_cache_options").ignore_all_but("prewarm")


def _settings(fields: Fields) -> Json:
    chat = {name: value for name, value in fields.values.items() if name in _SAME}
    if effort := fields.child("reasoning").text("effort"):
        chat["reasoning_effort"] = effort
    top = chat["top_logprobs"] = fields.integer("top_logprobs", 0, sampling.MAX_LOGPROBS)
    chat["logprobs"] = bool(top) or _LOGPROBS in fields.texts("include", 64)
    if "format" in fields.child("text"):
        form = _format(fields)
        given = {"schema": form.get("schema"), "strict": form.get("strict")}
        chat["response_format"] = {"type": form["type"], "json_schema": given}
    return chat


def _format(fields: Fields) -> Json:
    form = fields.child("text").child("format")
    kind = form.choice("type", ("text", "json_object", "json_schema"), "text")
    if kind != "json_schema":
        return {"type": kind}
    form.need("schema")
    return {
        "type": kind,
        "name": form.text("name", "reply"),
        "description": form.text("description") or None,
        "schema": form.child("schema").values,
        "strict": form.flag("strict"),
    }


def _repeated(fields: Fields) -> Json:
    """Call this once the chat request has checked the values."""
    given = ("instructions", "temperature", "top_p", "max_output_tokens", "prompt_cache_key")
    counts = ("presence_penalty", "frequency_penalty", "top_logprobs")
    return {
        **{name: fields.get(name) for name in given},
        **{name: fields.get(name) or 0 for name in counts},
        "text": {"format": _format(fields), "verbosity": "medium"},
        "reasoning": {"effort": fields.child("reasoning").text("effort") or None, "summary": None},
        "tool_choice": fields.get("tool_choice") or "auto",
        "parallel_tool_calls": fields.flag("parallel_tool_calls", True),
        "metadata": fields.child("metadata").values,
    }
