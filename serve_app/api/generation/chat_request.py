"""A chat request in OpenAI's form, which is the engine's too. Other protocols translate to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from serve_app.api.body import Json
from serve_app.api.generation.chat import ChatGeneration
from serve_app.api.generation.filters import CallReader
from serve_app.api.parsing import sampling
from serve_app.api.parsing.conversation import has_image, is_prefilled, read_messages
from serve_app.api.parsing.fields import INT_MAX, Fields
from serve_app.api.parsing.tools import Tools, call_or_answer_schema, call_schema, read_tools
from serve_app.api.request import prefixes
from serve_app.api.request.stages import AdmittedRequest, EngineRequest
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest

_KNOWN = sampling.KNOWN | {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs"),
    *("reasoning_effort", "reasoning_format", "thinking_budget_tokens", "chat_template_kwargs"),
    *("reasoning_budget_tokens", "reasoning", "modalities", "web_search_options", "verbosity"),
}
_REFUSED = sampling.REFUSED | {
    "functions": "use 'tools'",
    "n_probs": "use 'logprobs' and 'top_logprobs'",
    "function_call": "use 'tool_choice'",
    "audio": "models here write text only",
    "moderation": "nothing here moderates",
    "echo": "a reply never repeats its prompt",
    "chat_template": "the operator chooses the template",
}


@dataclass(frozen=True, slots=True)
class ChatRequest:
    body: Json
    """The engine's request, before it is fitted to the model."""
    top_logprobs: int | None
    call_reader: Callable[[], CallReader] | None
    stops: Sequence[str]
    cache_key: str

    @classmethod
    def parse(cls, fields: Fields, config: IngressConfig, stops: Sequence[str] = ()) -> Self:
        """The ingress itself watches for `stops`, for protocols that report which one was hit."""
        _screen(fields)
        body = sampling.read_sampling(fields) | _reasoning(fields)
        body["messages"] = read_messages(fields, config)
        reader = _add_tools(fields, body, read_tools(fields, config.limits.max_inputs))
        if (top := _logprobs(fields)) is not None:
            # The engine refuses `logprobs` in a stream with tools, but not its own `n_probs`.
            # For 0 alternatives, some builds give no scores at all.
            body["n_probs"] = max(1, top)
        if "json_schema" in body:
            schema = {"name": "reply", "schema": body["json_schema"]}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return cls(body, top, reader, stops, fields.text("prompt_cache_key"))

    async def prepare(self, request: AdmittedRequest) -> ChatGeneration:
        body = sampling.fitted(self.body, request)
        if "tools" in body and not request.facts.tools:
            raise BadRequest(
                f"The chat template of '{request.name}' has no tool support, so the model would "
                "never see 'tools'. Leave them out, or give the model a `chat_template` that has "
                "it.",
                code="tools_not_supported",
                param="tools",
            )
        if not request.facts.vision and has_image(body["messages"]):
            raise BadRequest(
                f"The model '{request.name}' takes no images: it has no multimodal projector "
                "(`mmproj`).",
                code="images_not_supported",
                param="messages",
            )
        digests = prefixes.of_chat(body).keyed(self.cache_key)
        call = EngineRequest("/v1/chat/completions", body, body.get("n", 1), digests)
        return ChatGeneration(request, call, self.top_logprobs, self.call_reader, self.stops)


def _screen(fields: Fields) -> None:
    fields.screen(_KNOWN, _REFUSED)
    if "web_search_options" in fields:
        raise fields.unsupported("web_search_options", "web search is not enabled on this server")
    if set(fields.texts("modalities", 8)) - {"text"}:
        raise fields.unsupported("modalities", "models here write text only")
    if fields.text("verbosity", "medium") != "medium":
        raise fields.unsupported("verbosity", "ask for the length you want in the prompt")
    for name in ("add_generation_prompt", "continue_final_message"):
        messages = fields.array("messages")
        last = messages[-1] if messages and isinstance(messages[-1], dict) else {}
        usual = (last.get("role") == "assistant") == (name == "continue_final_message")
        if fields.flag(name, usual) != usual:
            raise fields.unsupported(name, "only a final assistant message is continued, always")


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
        schema = call_schema(tools.allowed, several=several)
        body |= {"json_schema": schema, "tool_choice": "none"}
        return CallReader
    if "json_schema" in body:
        schema = call_or_answer_schema(tools.allowed, body["json_schema"])
        body |= {"json_schema": schema, "tool_choice": "none"}
        return partial(CallReader, [tool["function"]["name"] for tool in tools.allowed])
    if "parallel_tool_calls" in fields:
        body["parallel_tool_calls"] = several
    return None


def _logprobs(fields: Fields) -> int | None:
    top = fields.integer("top_logprobs", 0, sampling.MAX_LOGPROBS)
    if fields.flag("logprobs"):
        return top or 0
    if top:
        raise fields.bad("top_logprobs", "needs 'logprobs' to be true")
    return None


def _reasoning(fields: Fields) -> Json:
    body: Json = {}
    variables = dict(fields.child("chat_template_kwargs").values)
    grouped = fields.child("reasoning")  # OpenRouter's spelling, which many chat clients send.
    if grouped.flag("exclude"):
        raise grouped.unsupported("exclude", "leave out the reply's 'reasoning_content' yourself")
    if "enabled" in grouped:
        variables.setdefault("enable_thinking", grouped.flag("enabled"))
    if (budget := grouped.integer("max_tokens", -1, INT_MAX)) is not None:
        body["thinking_budget_tokens"] = budget
    if effort := fields.text("reasoning_effort") or grouped.text("effort"):
        # Older builds pass only `chat_template_kwargs` to the template.
        given = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        variables = given | variables
    if variables:
        body["chat_template_kwargs"] = variables
    if form := fields.choice("reasoning_format", ("none", "auto", "deepseek"), ""):
        body["reasoning_format"] = form
    for name in ("thinking_budget_tokens", "reasoning_budget_tokens"):
        if (budget := fields.integer(name, -1, INT_MAX)) is not None:
            body["thinking_budget_tokens"] = budget
    return body
