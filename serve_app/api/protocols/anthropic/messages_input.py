"""An Anthropic Messages request as a chat request."""

from serve_app.api.body import Json
from serve_app.api.parsing import sampling
from serve_app.api.parsing.fields import INT_MAX, Fields
from serve_app.api.protocols.anthropic.blocks import as_parts, blocks_in, parts_of, text_part
from serve_app.api.protocols.anthropic.tools import Tools

_SAME = sampling.PASSED_ON | {"chat_template_kwargs", "reasoning_effort"}
_KNOWN = _SAME | {
    *("messages", "system", "stream", "stop_sequences", "tools", "tool_choice", "thinking"),
    *("output_config", "output_format"),
    "speed",  # Anthropic's own, and no misspelling of `seed`.
}
_REFUSED = sampling.REFUSED | {
    "compaction": "nothing here compacts a conversation, so ask the model for a summary"
}
_THINKING = ("enabled", "disabled", "adaptive", "between_tools")
_ROLE_OF = {"tool_use": "assistant", "thinking": "assistant", "tool_result": "user"}


def as_chat(fields: Fields, most: int) -> Fields:
    fields.screen(_KNOWN, _REFUSED)
    sampling.check_one_choice(fields)
    if fields.child("thread").get("type") == "continue":
        raise fields.unsupported("thread", "this server stores nothing, so send all the messages")
    if fields.text("speed", "standard") != "standard":
        fields.ignore("speed")
    if not (items := list(fields.children("messages", most))):
        raise fields.bad("messages", "must hold at least one message")
    chat = {name: value for name, value in fields.values.items() if name in _SAME} | _output(fields)
    tools, system = Tools(fields, most), parts_of(fields, "system", most)
    messages = [{"role": "system", "content": system}] if system else []
    last_user = max((n for n, item in enumerate(items) if item.get("role") == "user"), default=0)
    for place, item in enumerate(items):
        turn = _turn(item, tools, most)
        if place > last_user or item.get("clear_at") != "next_user_message":
            messages += turn
        if effort := item.child("output_config").text("effort"):
            chat["reasoning_effort"] = effort
    return fields.derived(
        chat | {"messages": messages} | tools.as_chat(fields.child("tool_choice"))
    )


def _turn(item: Fields, tools: Tools, most: int) -> list[Json]:
    role = item.choice("role", ("user", "assistant", "system"))
    if role != "system":
        item.need("content")
    results: list[Json] = []
    message: Json = {"role": role, "content": [], "tool_calls": [], "reasoning_content": ""}
    for block in blocks_in(item, "content", most):
        kind = block.text("type", None)
        if _ROLE_OF.get(kind, role) != role:
            raise block.bad(
                "type", f"is '{kind}', which only a message of the {_ROLE_OF[kind]} has"
            )
        if kind == "tool_use":
            function = {"name": block.text("name", None), "arguments": block.child("input").values}
            message["tool_calls"].append({"id": block.text("id", None), "function": function})
            tools.show(block.text("name"))
        elif kind == "tool_result":
            results.append(_result(block, tools, most))
        elif kind == "thinking":
            message["reasoning_content"] += block.text("thinking")
        elif kind in ("tool_addition", "tool_removal"):
            tools.change(block)
        else:
            message["content"] += as_parts(block, most)
    return (
        results if (results or role == "system") and not message["content"] else [*results, message]
    )


def _result(block: Fields, tools: Tools, most: int) -> Json:
    for inner in blocks_in(block, "content", most):
        if inner.get("type") == "tool_reference":
            tools.show(inner.text("tool_name", None))
    parts = parts_of(block, "content", most)
    if block.flag("is_error"):
        first = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
        parts.insert(0, text_part(f"Error: {first}"))
    return {"role": "tool", "tool_call_id": block.text("tool_use_id", None), "content": parts}


def _output(fields: Fields) -> Json:
    output, thinking = fields.child("output_config"), fields.child("thinking")
    output.ignore_all_but("effort", "format")
    thinking.ignore_all_but("type", "budget_tokens")
    chat: Json = {}
    if effort := output.text("effort"):
        chat["reasoning_effort"] = effort
    form = output.child("format") if "format" in output else fields.child("output_format")
    if form.values:
        form.choice("type", ("json_schema",))
        form.need("schema")
        given = {"schema": form.child("schema").values}
        chat["response_format"] = {"type": "json_schema", "json_schema": given}
    if kind := thinking.choice("type", _THINKING, ""):
        variables = fields.child("chat_template_kwargs").values
        chat["chat_template_kwargs"] = variables | {"enable_thinking": kind != "disabled"}
        chat["thinking_budget_tokens"] = thinking.integer("budget_tokens", 0, INT_MAX)
    return chat
