"""A chat's custom tools and older `functions`, as the function tools that an engine knows."""

from dataclasses import dataclass
from typing import Any

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocols.openai import custom_tools


@dataclass(frozen=True, slots=True)
class CallForms:
    """How the client expects calls back."""

    custom: frozenset[str] = frozenset()
    legacy: bool = False


def with_functions(fields: Fields, most: int) -> tuple[Fields, CallForms]:
    values = {k: v for k, v in fields.values.items() if k not in ("functions", "function_call")}
    if fields.array("messages", most):
        values["messages"] = _history(list(fields.children("messages")))
    if fields.array("functions") and not fields.array("tools"):
        values["tools"] = [{"function": item.values} for item in fields.children("functions", most)]
        choice = fields.get("function_call")
        values["tool_choice"] = {"function": choice} if isinstance(choice, dict) else choice
        return fields.derived(values | {"parallel_tool_calls": False}), CallForms(legacy=True)
    if fields.get("functions"):
        raise fields.bad("functions", "can't be combined with 'tools'; send them all as 'tools'")
    tools, custom = [], set()
    for tool in fields.children("tools", most):
        if tool.get("type") == "custom":
            tools.append({"function": custom_tools.as_function(tool.child("custom"))})
            custom.add(tools[-1]["function"]["name"])
        else:
            tools.append(tool.values)
    if custom:
        values |= {"tools": tools, "tool_choice": _choice(fields.get("tool_choice"))}
    return fields.derived(values), CallForms(frozenset(custom))


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "custom", "custom": named}:
            return {"function": named}
        case {"allowed_tools": {"tools": list(tools)} as allowed}:
            return choice | {"allowed_tools": allowed | {"tools": [*map(_choice, tools)]}}
    return choice


def _history(messages: list[Fields]) -> list[Json]:
    history, call_id = [], ""
    for place, message in enumerate(messages):
        changes: Json = {}
        if message.get("role") == "function":
            content = message.get("content") or ""
            changes = {"role": "tool", "tool_call_id": call_id, "content": content}
        elif "tool_calls" in message:
            changes = {"tool_calls": [*map(_call, message.children("tool_calls"))]}
        elif "function_call" in message:
            # Some templates take only ids of nine letters and digits.
            call_id, function = f"call{place:05}", message.child("function_call").values
            changes = {"tool_calls": [{"id": call_id, "function": function}]}
        history.append(message.values | changes)
    return history


def _call(call: Fields) -> Json:
    if "custom" not in call:
        return call.values
    custom = call.child("custom")
    function = {"name": custom.text("name", None), "arguments": custom_tools.as_arguments(custom)}
    return {"id": call.get("id"), "function": function}
