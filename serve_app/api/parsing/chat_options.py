"""A chat request's settings, apart from sampling, messages and tools."""

from serve_app.api.body import Json
from serve_app.api.parsing import sampling
from serve_app.api.parsing.fields import INT_MAX, Fields

_KNOWN = sampling.KNOWN | {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs"),
    *("reasoning_effort", "reasoning_format", "thinking_budget_tokens", "chat_template_kwargs"),
    *("reasoning_budget_tokens", "reasoning", "modalities", "web_search_options", "verbosity"),
}
_REFUSED = sampling.REFUSED | {
    "n_probs": "use 'logprobs' and 'top_logprobs'",
    "audio": "models here write text only, so leave it out",
    "echo": "a reply never repeats its prompt",
    "chat_template": "the operator chooses the template",
}


def screen(fields: Fields) -> None:
    fields.screen(_KNOWN, _REFUSED)
    if "web_search_options" in fields:
        fields.ignore("web_search_options")
    if set(fields.texts("modalities", 8)) - {"text"}:
        raise fields.unsupported("modalities", "models here write text only, so ask for 'text'")
    if fields.text("verbosity", "medium") != "medium":
        fields.ignore("verbosity")
    policy = fields.child("moderation").child("policy")
    if any(policy.child(side).get("mode") == "block" for side in ("input", "output")):
        raise fields.unsupported("moderation", "nothing here can block text, so check it yourself")
    for name in ("add_generation_prompt", "continue_final_message"):
        messages = fields.array("messages")
        last = messages[-1] if messages and isinstance(messages[-1], dict) else {}
        usual = (last.get("role") == "assistant") == (name == "continue_final_message")
        if fields.flag(name, usual) != usual:
            raise fields.unsupported(name, "only a final assistant message is continued, always")


def top_logprobs(fields: Fields) -> int | None:
    top = fields.integer("top_logprobs", 0, sampling.MAX_LOGPROBS)
    if fields.flag("logprobs"):
        return top or 0
    if top:
        raise fields.bad("top_logprobs", "needs 'logprobs' to be true")
    return None


def reasoning(fields: Fields) -> Json:
    body: Json = {}
    variables = dict(fields.child("chat_template_kwargs").values)
    grouped = fields.child("reasoning")  # OpenRouter's spelling, which many chat clients send.
    if grouped.flag("exclude"):
        grouped.ignore("exclude")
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
