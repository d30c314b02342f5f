"""A chat request in OpenAI's form, which is the engine's too. Other protocols translate to it."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from serve_app.api.body import Json
from serve_app.api.generation import prompt_size
from serve_app.api.generation.chat import ChatGeneration
from serve_app.api.generation.filters import CallReader
from serve_app.api.generation.resume import spells_control_token
from serve_app.api.generation.strict import StrictSchemas
from serve_app.api.generation.tagged import is_tagged
from serve_app.api.parsing import chat_options, media, sampling
from serve_app.api.parsing.constraints import constrained_chat, for_schema, read_grammar
from serve_app.api.parsing.conversation import is_prefilled, read_messages
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.formats import Format, read_format
from serve_app.api.parsing.tools import (
    Tools,
    call_or_answer_schema,
    call_schema,
    held_tools,
    read_tools,
)
from serve_app.api.request import prefixes
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.api.schemas.document import Document
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest


@dataclass(frozen=True, slots=True)
class ChatRequest:
    body: Json
    """The engine's request, before it is fitted to the model."""
    top_logprobs: int | None
    call_reader: Callable[[], CallReader] | None
    stops: Sequence[str]
    cache_key: str
    strict: StrictSchemas | None
    held_if_tagged: list[tuple[Json, Document]]
    drops_history: bool = False

    @classmethod
    def parse(cls, fields: Fields, config: IngressConfig, stops: Sequence[str] = ()) -> Self:
        """The ingress itself watches for `stops`, for protocols that report which one was hit."""
        chat_options.screen(fields)
        body = sampling.read_unconstrained(fields) | chat_options.reasoning(fields)
        if form := read_format(fields):
            body["json_schema"] = form.fitted.schema
        body |= read_grammar(fields, has_format=bool(form))
        body["messages"] = read_messages(fields, config)
        tools = read_tools(fields, config.limits.max_inputs, has_format=bool(form))
        reader = _add_tools(fields, body, tools)
        if (top := chat_options.top_logprobs(fields)) is not None:
            # The engine refuses `logprobs` in a stream with tools, but not its own `n_probs`.
            # For 0 alternatives, some builds give no scores at all.
            body["n_probs"] = max(1, top)
        if "json_schema" in body:
            param = form.param if form and not tools.forced else "tools"
            constraint = for_schema(body.pop("json_schema"), param)
            body = constrained_chat(body, constraint)
        cache_key = fields.text("prompt_cache_key")
        return cls(body, top, reader, stops, cache_key, _strict(form, tools), tools.held_if_tagged)

    async def count_tokens(self, request: AdmittedRequest) -> int:
        body = self._for_model(request)
        prompt_size.check_countable(request, prompt_size.chat_texts(body))
        return await self._generation(request, body).count_prompt_tokens()

    async def prepare(self, request: AdmittedRequest) -> ChatGeneration:
        body = self._for_model(request)
        body = prompt_size.fitted_chat(request, body, drops_history=self.drops_history)
        if "json_schema" in body and is_prefilled(body["messages"]):
            await _check_prefill(request, body["messages"][-1])
        if self.strict and self.held_if_tagged and await is_tagged(request, body["tools"]):
            fields = Fields({}, ignored=request.ignored)
            held = await asyncio.to_thread(held_tools, fields, self.held_if_tagged)
            return replace(self, strict=self.strict.holding(held))._generation(request, body)
        return self._generation(request, body)

    def _for_model(self, request: AdmittedRequest) -> Json:
        body = sampling.fitted(self.body, request)
        if "tools" in body and not request.facts.tools:
            raise BadRequest(
                f"The chat template of '{request.name}' has no tool support, so the model would "
                "never see 'tools'. Leave them out, or give the model a `chat_template` that has "
                "it.",
                code="tools_not_supported",
                param="tools",
            )
        if any(map(media.has_image, messages := body["messages"])):
            if request.facts.vision:
                body["messages"] = media.with_images_from_user(messages)
            else:
                body["messages"] = media.without_images(messages, request.name)
                request.ignored.add("images")
        return body

    def _generation(self, request: AdmittedRequest, body: Json) -> ChatGeneration:
        digests = prefixes.of_chat(body).keyed(self.cache_key)
        call = EngineRequest("/v1/chat/completions", body, body.get("n", 1), digests)
        return ChatGeneration(
            request,
            call,
            self.top_logprobs,
            self.call_reader,
            self.stops,
            self.strict,
            self.drops_history,
        )


async def _check_prefill(request: AdmittedRequest, message: Json) -> None:
    text = json.dumps(message, ensure_ascii=False)
    if await spells_control_token(request.fetch, text):
        raise BadRequest(
            "With a JSON format, the final assistant message must not spell one of the model's "
            "control tokens. Take it out of that message.",
            param="messages",
        )


def _strict(form: Format | None, tools: Tools) -> StrictSchemas | None:
    answer = form.fitted.document if form and form.strict else None
    if answer or tools.strict or tools.held:
        return StrictSchemas(answer, tools.strict, tools.held)
    return None


def _add_tools(fields: Fields, body: Json, tools: Tools) -> Callable[[], CallReader] | None:
    """Returns what finds the calls in the reply, where the engine does not."""
    if not tools.offered:
        return None
    if "grammar" in body:
        raise fields.bad("grammar", "can't be combined with tools")
    body["tools"], several = tools.offered, fields.flag("parallel_tool_calls")
    has_prefill_text = is_prefilled(body["messages"]) and body["messages"][-1]["content"]
    if (tools.forced or "json_schema" in body) and has_prefill_text:
        problem = "can't end with the assistant's if tools come with a required call or a format"
        raise fields.bad("messages", problem)
    if tools.forced:
        schema = call_schema(fields, tools.allowed, several=several)
        body |= {"json_schema": schema, "tool_choice": "none"}
        return CallReader
    if "json_schema" in body:
        schema = call_or_answer_schema(fields, tools.allowed, body["json_schema"])
        body |= {"json_schema": schema, "tool_choice": "none"}
        return partial(CallReader, [tool["function"]["name"] for tool in tools.allowed])
    if "parallel_tool_calls" in fields:
        body["parallel_tool_calls"] = several
    return None
