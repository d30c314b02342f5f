"""A Responses request as a chat request."""

from serve_app.api.body import Json
from serve_app.api.parsing import sampling
from serve_app.api.parsing.fields import Fields

STATELESS = "this server stores nothing, so send the whole conversation in 'input'"

_SAME = sampling.PASSED_ON | {"parallel_tool_calls", "chat_template_kwargs", "reasoning_effort"}
_KNOWN = _SAME | {
    *("input", "instructions", "stream", "max_output_tokens", "tools", "tool_choice", "text"),
    *("reasoning", "include", "top_logprobs", "truncation", "stream_options"),
}
_REFUSED = sampling.REFUSED | {
    **dict.fromkeys(("previous_response_id", "conversation", "prompt", "background"), STATELESS),
    "store": f"{STATELESS}, and leave 'store' out or false",
    "context_management": "nothing here compacts a conversation",
    "moderation": "nothing here moderates",
}
_ITEMS = ("message", "function_call", "function_call_output", "reasoning", "item_reference")
_PARTS = ("input_text", "output_text", "text", "refusal", "input_image")


def as_chat(fields: Fields, most: int) -> Json:
    fields.screen(_KNOWN, _REFUSED)
    sampling.check_one_choice(fields)
    if fields.text("truncation", "disabled") != "disabled":
        raise fields.unsupported("truncation", "shorten the input yourself")
    chat = {name: value for name, value in fields.values.items() if name in _SAME}
    chat["messages"] = _messages(fields, most)
    if effort := fields.child("reasoning").text("effort"):
        chat["reasoning_effort"] = effort
    chat["tools"] = [{"function": tool} for tool in function_tools(fields, most)]
    chat["tool_choice"] = _choice(fields)
    top = chat["top_logprobs"] = fields.integer("top_logprobs", 0, sampling.MAX_LOGPROBS)
    chat["logprobs"] = bool(top) or "message.output_text.logprobs" in fields.texts("include", 64)
    text = fields.child("text")
    chat["verbosity"] = text.get("verbosity")
    if "format" in text:
        form = text.child("format")
        kind = form.choice("type", ("text", "json_object", "json_schema"))
        schema = form.need("schema") if kind == "json_schema" else None
        chat["response_format"] = {"type": kind, "schema": schema}
    return chat


def function_tools(fields: Fields, most: int) -> list[Json]:
    tools = []
    for tool in fields.children("tools", most):
        if tool.text("type", None) != "function":
            raise tool.unsupported("type", "this server runs no tools itself; use functions")
        tools.append(
            {
                "type": "function",
                "name": tool.text("name", None),
                "description": tool.text("description"),
                "parameters": tool.child("parameters").values,
                "strict": tool.flag("strict"),
            }
        )
    return tools


def _choice(fields: Fields) -> Json | str:
    if isinstance(fields.get("tool_choice"), str | None):
        return fields.text("tool_choice", "auto")
    choice = fields.child("tool_choice")
    if choice.choice("type", ("function", "allowed_tools")) == "function":
        return {"function": {"name": choice.text("name", None)}}
    tools = [{"function": {"name": tool.text("name", None)}} for tool in choice.children("tools")]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


def _messages(fields: Fields, most: int) -> list[Json]:
    instructions = fields.text("instructions")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(given := fields.need("input"), str):
        return [*messages, {"role": "user", "content": given}]
    for item in fields.children("input", most):
        _add(messages, item, most)
    if not messages:
        raise fields.bad("input", "must hold at least one item")
    return messages


def _add(messages: list[Json], item: Fields, most: int) -> None:
    kind = item.choice("type", _ITEMS, "message")
    if kind == "item_reference":
        raise item.unsupported("type", STATELESS)
    if kind == "function_call_output":
        call, output = item.text("call_id", None), _content(item, "output", most)
        messages.append({"role": "tool", "tool_call_id": call, "content": output})
    elif kind == "function_call":
        function = {"name": item.text("name", None), "arguments": item.text("arguments")}
        _reply(messages)["tool_calls"].append({"id": item.text("call_id"), "function": function})
    elif kind == "reasoning":
        parts = item.children("content" if item.get("content") else "summary", most)
        _reply(messages)["reasoning_content"] += "".join(part.text("text") for part in parts)
    elif (role := item.choice("role", ("user", "assistant", "system", "developer"))) == "assistant":
        _reply(messages)["content"] += _content(item, "content", most)
    else:
        messages.append({"role": role, "content": _content(item, "content", most)})


def _reply(messages: list[Json]) -> Json:
    """The assistant's turn: its reasoning, text and calls are separate items here."""
    if not messages or messages[-1]["role"] != "assistant":
        turn = {"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []}
        messages.append(turn)
    return messages[-1]


def _content(item: Fields, name: str, most: int) -> list[Json]:
    if isinstance(text := item.need(name), str):
        return [{"type": "text", "text": text}]
    return [_part(part) for part in item.children(name, most)]


def _part(part: Fields) -> Json:
    kind = part.choice("type", _PARTS)
    if kind != "input_image":
        return {"type": "text", "text": part.text(kind if kind == "refusal" else "text", None)}
    if "file_id" in part:
        raise part.unsupported("file_id", "this server stores no files, so send a data: URL")
    return {"type": "image_url", "image_url": {"url": part.text("image_url", None)}}
