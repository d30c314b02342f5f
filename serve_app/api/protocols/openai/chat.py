"""/v1/chat/completions. The Responses and Messages routes are translations over it."""

from collections.abc import Callable, Sequence
from functools import partial

from serve_app.api.generation import prefixes
from serve_app.api.generation.chat import ChatGeneration, merge_chat
from serve_app.api.generation.failover import collect
from serve_app.api.generation.filters import CallReader
from serve_app.api.http.body import Json
from serve_app.api.job import Job, Order
from serve_app.api.parsing import sampling
from serve_app.api.parsing.conversation import has_image, read_messages
from serve_app.api.parsing.fields import INT_MAX, Fields
from serve_app.api.parsing.tools import Tools, call_or_answer_schema, call_schema, read_tools
from serve_app.api.protocols.openai import chunks
from serve_app.api.route import Stream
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


async def handle(job: Job, body: Json) -> Json | Stream:
    fields = Fields(body)
    stream, with_usage = fields.flag("stream"), chunks.wants_usage(fields)
    make = await prepare(job, body)
    if stream:
        return chunks.streamed(make(), "chatcmpl", "chat.completion.chunk", with_usage)
    generation, events = await collect(make)
    return chunks.whole(generation, "chatcmpl", "chat.completion", merge_chat(events))


async def prepare(job: Job, body: Json, stops: Sequence[str] = ()) -> Callable[[], ChatGeneration]:
    """Check a chat request and admit it. `stops` are watched for here, not in the engine."""
    fields = Fields(body)
    job.choose(body, "generate")
    _screen(fields)
    request = sampling.read_sampling(fields) | _reasoning(fields)
    request["messages"] = read_messages(fields, job.config)
    tools = read_tools(fields, job.config.limits.max_inputs)
    reader = _add_tools(fields, request, tools)
    top = _logprobs(fields)
    if top is not None:
        # For 0 alternatives, some builds give no scores at all.
        request |= {"logprobs": True, "top_logprobs": max(1, top)}
    if "json_schema" in request:
        schema = {"name": "reply", "schema": request["json_schema"]}
        request["response_format"] = {"type": "json_schema", "json_schema": schema}
    cache_key = fields.text("prompt_cache_key")

    facts = await job.start()
    sampling.fit_sampling(request, job.model.config, facts)
    if tools.offered and not facts.tools:
        raise BadRequest(
            f"The chat template of '{job.name}' has no tool support, so the model would never see "
            "'tools'. Leave them out, or give the model a `chat_template` that has it.",
            code="tools_not_supported",
            param="tools",
        )
    if not facts.vision and has_image(request["messages"]):
        raise BadRequest(
            f"The model '{job.name}' takes no images: it has no multimodal projector (`mmproj`).",
            code="images_not_supported",
            param="messages",
        )
    digests = prefixes.of_chat(request).keyed(cache_key)
    order = Order("/v1/chat/completions", request, request.get("n", 1), digests)
    return partial(ChatGeneration, job, order, top, reader, stops)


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


def _add_tools(fields: Fields, request: Json, tools: Tools) -> Callable[[], CallReader] | None:
    """Returns what finds the calls in the reply, where the engine does not."""
    if not tools.offered:
        return None
    if "grammar" in request:
        raise fields.bad("grammar", "can't be combined with tools")
    request["tools"], several = tools.offered, fields.flag("parallel_tool_calls")
    if (tools.forced or "json_schema" in request) and _prefilled(request["messages"]):
        problem = "can't end with the assistant's if tools come with a required call or a format"
        raise fields.bad("messages", problem)
    if tools.forced:
        schema = call_schema(tools.allowed, several=several)
        request |= {"json_schema": schema, "tool_choice": "none"}
        return CallReader
    if "json_schema" in request:
        schema = call_or_answer_schema(tools.allowed, request["json_schema"])
        request |= {"json_schema": schema, "tool_choice": "none"}
        return partial(CallReader, [tool["function"]["name"] for tool in tools.allowed])
    if "parallel_tool_calls" in fields:
        request["parallel_tool_calls"] = several
    return None


def _prefilled(messages: list[Json]) -> bool:
    return messages[-1]["role"] == "assistant" and bool(messages[-1].get("content"))


def _logprobs(fields: Fields) -> int | None:
    top = fields.integer("top_logprobs", 0, sampling.MAX_LOGPROBS)
    if fields.flag("logprobs"):
        return top or 0
    if top:
        raise fields.bad("top_logprobs", "needs 'logprobs' to be true")
    return None


def _reasoning(fields: Fields) -> Json:
    request: Json = {}
    variables = dict(fields.child("chat_template_kwargs").values)
    grouped = fields.child("reasoning")  # OpenRouter's spelling, which many chat clients send.
    if grouped.flag("exclude"):
        raise grouped.unsupported("exclude", "leave out the reply's 'reasoning_content' yourself")
    if "enabled" in grouped:
        variables.setdefault("enable_thinking", grouped.flag("enabled"))
    if (budget := grouped.integer("max_tokens", -1, INT_MAX)) is not None:
        request["thinking_budget_tokens"] = budget
    if effort := fields.text("reasoning_effort") or grouped.text("effort"):
        # Older builds pass only `chat_template_kwargs` to the template.
        given = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        variables = given | variables
    if variables:
        request["chat_template_kwargs"] = variables
    if form := fields.choice("reasoning_format", ("none", "auto", "deepseek"), ""):
        request["reasoning_format"] = form
    for name in ("thinking_budget_tokens", "reasoning_budget_tokens"):
        if (budget := fields.integer(name, -1, INT_MAX)) is not None:
            request["thinking_budget_tokens"] = budget
    return request
