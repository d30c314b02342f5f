"""An Anthropic Messages request as a chat request."""

from serve_app.api.body import Json
from serve_app.api.parsing import sampling
from serve_app.api.parsing.fields import INT_MAX, Fields

_SAME = sampling.PASSED_ON | {"chat_template_kwargs", "reasoning_effort"}
_KNOWN = _SAME | {
    *("messages", "system", "stream", "stop_sequences", "tools", "tool_choice", "thinking"),
    *("output_config", "output_format"),
    "speed",  # Anthropic's own, and no misspelling of `seed`.
}
_REFUSED = sampling.REFUSED | dict.fromkeys(
    ("container", "mcp_servers"), "this server runs no tools itself"
)
_BLOCKS = {
    "system": ("text",),
    "user": ("text", "image", "document", "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}


def as_chat(fields: Fields, most: int) -> Json:
    fields.screen(_KNOWN, _REFUSED)
    sampling.check_one_choice(fields)
    system = [_part(block) for block in _blocks(fields, "system", most)]
    messages = [{"role": "system", "content": system}] if system else []
    if not fields.array("messages"):
        raise fields.bad("messages", "must hold at least one message")
    for item in fields.children("messages", most):
        messages += _turn(item, most)
    chat = {name: value for name, value in fields.values.items() if name in _SAME}
    return chat | {"messages": messages} | _tools(fields, most) | _output(fields)


def _blocks(holder: Fields, name: str, most: int) -> list[Fields]:
    if isinstance(text := holder.get(name), str):
        return [Fields({"type": "text", "text": text})] if text else []
    return list(holder.children(name, most))


def _turn(item: Fields, most: int) -> list[Json]:
    role = item.choice("role", _BLOCKS)
    item.need("content")
    results: list[Json] = []
    message: Json = {"role": role, "content": [], "tool_calls": [], "reasoning_content": ""}
    for block in _blocks(item, "content", most):
        kind = block.choice("type", _BLOCKS[role])
        if kind == "tool_use":
            function = {"name": block.text("name", None), "arguments": block.child("input").values}
            message["tool_calls"].append({"id": block.text("id", None), "function": function})
        elif kind == "tool_result":
            parts = [_part(inner) for inner in _blocks(block, "content", most)]
            text = "\n".join(part["text"] for part in parts if "text" in part)
            text = f"Error: {text}" if block.flag("is_error") else text
            call = block.text("tool_use_id", None)
            results.append({"role": "tool", "tool_call_id": call, "content": text})
            # Templates take images from the user only.
            message["content"] += [part for part in parts if "text" not in part]
        elif kind == "thinking":
            message["reasoning_content"] += block.text("thinking")
        elif kind != "redacted_thinking":
            message["content"].append(_part(block))
    return results if results and not message["content"] else [*results, message]


def _part(block: Fields) -> Json:
    kind = block.choice("type", ("text", "image", "document"))
    if kind == "text":
        return {"type": "text", "text": block.text("text", None)}
    source = block.child("source")
    if kind == "document":
        source.choice("type", ("text",))
        return {"type": "text", "text": source.text("data", None)}
    if source.choice("type", ("base64", "url")) == "url":
        url = source.text("url", None)
    else:
        url = f"data:{source.text('media_type', None)};base64,{source.text('data', None)}"
    return {"type": "image_url", "image_url": {"url": url}}


def _tools(fields: Fields, most: int) -> Json:
    chat: Json = {"tools": []}
    for tool in fields.children("tools", most):
        if tool.text("type", "custom") != "custom":
            raise tool.unsupported("type", "this server runs no tools itself; define your own")
        function = {
            "name": tool.text("name", None),
            "description": tool.text("description"),
            "parameters": tool.child("input_schema").values,
            "strict": tool.flag("strict"),
        }
        chat["tools"].append({"function": function})
    choice = fields.child("tool_choice")
    kind = choice.choice("type", ("auto", "any", "tool", "none"), "auto")
    if kind == "tool":
        chat["tool_choice"] = {"function": {"name": choice.text("name", None)}}
    else:
        chat["tool_choice"] = "required" if kind == "any" else kind
    if "disable_parallel_tool_use" in choice:
        chat["parallel_tool_calls"] = not choice.flag("disable_parallel_tool_use")
    return chat


def _output(fields: Fields) -> Json:
    output, thinking = fields.child("output_config"), fields.child("thinking")
    chat: Json = {}
    if effort := output.text("effort"):
        chat["reasoning_effort"] = effort
    form = output.child("format") if "format" in output else fields.child("output_format")
    if form.values:
        form.choice("type", ("json_schema",))
        chat["json_schema"] = Fields(form.need("schema"), form.where("schema")).values
    if kind := thinking.choice("type", ("enabled", "disabled", "adaptive"), ""):
        variables = fields.child("chat_template_kwargs").values
        chat["chat_template_kwargs"] = variables | {"enable_thinking": kind != "disabled"}
        chat["thinking_budget_tokens"] = thinking.integer("budget_tokens", 0, INT_MAX)
    return chat
