"""A Responses request as a chat request."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Self

from serve_app.api.body import Json
from serve_app.api.generation import failover
from serve_app.api.generation.base import Generation
from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.generation.prewarm import Prewarm
from serve_app.api.parsing import sampling
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Stream
from serve_app.api.protocols.openai.responses import compaction
from serve_app.api.protocols.openai.responses.items import STATELESS, History
from serve_app.api.protocols.openai.responses.renderer import CompactionRenderer, ResponseRenderer
from serve_app.api.protocols.openai.responses.steering import Steering
from serve_app.api.protocols.openai.responses.tools import Tools
from serve_app.api.request.stages import AdmittedRequest
from serve_app.config.ingress import IngressConfig

_SAME = sampling.PASSED_ON | {
    *("parallel_tool_calls", "chat_template_kwargs", "reasoning_effort", "moderation")
}
_KNOWN = _SAME | {
    *("input", "instructions", "stream", "max_output_tokens", "tools", "tool_choice", "text"),
    *("reasoning", "include", "top_logprobs", "truncation", "stream_options", "metadata"),
    "prompt_cache_options",
}
_REFUSED = sampling.REFUSED | {
    "previous_response_id": STATELESS,
    "conversation": "this server stores nothing of that kind, so use 'previous_response_id'",
    "prompt": "this server stores nothing of that kind, so send 'instructions' and 'input'",
}
_FOR_A_SUMMARY = {"tool_choice": "none", "response_format": None, "reasoning_effort": "none"}
_LOGPROBS = "message.output_text.logprobs"
Keep = Callable[[Json], Awaitable[Json]]


@dataclass(frozen=True, slots=True)
class ResponseRequest:
    chat: ChatRequest
    tools: Tools
    repeated: Json
    """The settings that a response repeats."""
    prewarm: bool
    compacts: bool

    @classmethod
    def parse(cls, fields: Fields, config: IngressConfig) -> Self:
        fields.screen(_KNOWN, _REFUSED)
        sampling.check_one_choice(fields)
        tools = Tools(fields, config.limits.max_inputs)
        history = History(fields, tools, config.limits.max_inputs)
        fields = fields.derived(fields.values | history.settings)
        _note_hints(fields)
        chat = _settings(fields) | tools.as_chat(fields) | {"messages": history.messages}
        chat |= _FOR_A_SUMMARY if history.compacts else {}
        parsed = ChatRequest.parse(fields.derived(chat), config)
        truncation = fields.choice("truncation", ("auto", "disabled"), "disabled")
        parsed = replace(parsed, drops_history=truncation == "auto" or history.compacts)
        prewarm = fields.child("prompt_cache_options").flag("prewarm")
        return cls(
            parsed,
            tools,
            _repeated(fields) | {"tools": tools.repeated, "truncation": truncation},
            prewarm,
            history.compacts,
        )

    async def answer(
        self,
        request: AdmittedRequest,
        keep: Keep,
        *,
        stream: bool,
        steering: Steering | None = None,
    ) -> Json | Stream:
        """`keep` gets the finished response before the client does, and may change it."""
        chat = await self.chat.prepare(request)
        if self.compacts:
            compaction.limit_summary(chat)
        generation: Generation = Prewarm.of(chat) if self.prewarm else chat
        if not stream:
            generation, events = await failover.collect(generation)
            return await keep(self._renderer(generation, steering).reply(events))
        renderer = self._renderer(generation, steering)

        async def chunks() -> AsyncGenerator[bytes, None]:
            async with aclosing(failover.stream(generation, renderer.stream, bytes)) as parts:
                async for part in parts:
                    yield part
                    if renderer.steered:
                        break
            yield renderer.ended(await keep(renderer.finish()))

        return Stream(chunks(), renderer)

    def _renderer(self, generation: Generation, steering: Steering | None) -> ResponseRenderer:
        given = generation, self.repeated, self.tools, steering
        if self.compacts:
            return CompactionRenderer(self.chat.body["messages"], *given)
        return ResponseRenderer(*given)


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


def _tool_choice(fields: Fields) -> Json | str:
    choice: Json | str = fields.get("tool_choice") or "auto"
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        # A request may leave the mode out, and a response may not.
        return choice | {"mode": choice.get("mode") or "auto"}
    return choice


def _repeated(fields: Fields) -> Json:
    """Call this once the chat request has checked the values."""
    given = ("instructions", "temperature", "top_p", "max_output_tokens", "prompt_cache_key")
    counts = ("presence_penalty", "frequency_penalty", "top_logprobs")
    return {
        **{name: fields.get(name) for name in given},
        **{name: fields.get(name) or 0 for name in counts},
        "text": {"format": _format(fields), "verbosity": "medium"},
        "reasoning": {"effort": fields.child("reasoning").text("effort") or None, "summary": None},
        "tool_choice": _tool_choice(fields),
        "parallel_tool_calls": fields.flag("parallel_tool_calls", True),
        "metadata": fields.child("metadata").values,
    }
