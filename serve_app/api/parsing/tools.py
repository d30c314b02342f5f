"""A request's tools, and the schemas that hold a reply to calls of them."""

import time
from dataclasses import dataclass, replace
from typing import Any

from serve_app.api.body import Json
from serve_app.api.parsing.constraints import TOO_COMPLEX, for_schema, within_limits
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.formats import screen_rules
from serve_app.api.schemas.affording import Affording
from serve_app.api.schemas.budget import Budget, TooBig
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.fitting import Fitter
from serve_app.api.schemas.strings import has_string_rules

MOST_CHOSEN_FROM = 1000
"""The engine follows each tool apart until the model has named one."""
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_HELD_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class HeldTool:
    """A strict tool with rules that an engine enforces only in a required call."""

    document: Document
    constraint: Json
    """The engine's field for that call."""


@dataclass(frozen=True, slots=True)
class Tools:
    offered: list[Json]
    """What the prompt shows."""
    allowed: list[Json]
    """What the reply may call, with the schemas as the client sent them."""
    forced: bool
    strict: dict[str, Document]
    """The parameters of the strict ones among those allowed, apart from those that are held."""
    held: dict[str, HeldTool]
    held_if_tagged: list[tuple[Json, Document]]
    """Strict ones with rules for a string, which an engine drops if the string has its own tag."""


@within_limits("tools")
def read_tools(fields: Fields, most: int, *, has_format: bool = False) -> Tools:
    tools = [_tool(item) for item in fields.children("tools", most)]
    if isinstance(fields.get("tool_choice"), str | None):
        mode = fields.choice("tool_choice", ("auto", "none", "required"), "auto")
        chosen = tools
    else:
        mode, chosen = _named_choice(fields.child("tool_choice"), tools)
    if mode == "required" and not chosen:
        raise fields.bad("tool_choice", "requires a call, but 'tools' is empty")
    allowed, fitter = [] if mode == "none" else chosen, Fitter()
    # Otherwise the calls follow `call_schema`, and the engine makes no grammar of the tools.
    affording = Affording() if mode == "auto" and not has_format else None
    if affording and len(allowed) > MOST_CHOSEN_FROM:
        problem = f"has {len(allowed)} items; unless a call is required, the limit is "
        raise fields.bad("tools", f"{problem}{MOST_CHOSEN_FROM}", TOO_COMPLEX)
    shown = tools if mode == "required" else allowed
    # Refused as a whole, before any work on the first ones.
    Budget().admit([tool["function"]["parameters"] for tool in shown])
    offered, strict, to_hold, if_tagged = [], {}, [], []
    for tool in shown:
        function = dict(tool["function"])
        is_strict = function.pop("strict")
        fitted = fitter.fit(
            function["parameters"], shown=True, enforced=bool(affording), strict=is_strict
        )
        if affording:
            fitted = replace(fitted, schema=affording.tool(fitted.schema, fitted.report))
        offered.append(tool | {"function": function | {"parameters": fitted.schema}})
        if affording and is_strict and fitted.report.unenforced:
            to_hold.append((tool, fitted.document))
            fitted.report.unenforced.clear()
        elif is_strict:
            strict[function["name"]] = fitted.document
            if affording and has_string_rules(fitted.schema):
                if_tagged.append((tool, fitted.document))
        if affording:
            screen_rules(fitted.report, fields, "tools")
    held = held_tools(fields, to_hold)
    return Tools(offered, allowed, mode == "required", strict, held, if_tagged)


@within_limits("tools")
def held_tools(fields: Fields, tools: list[tuple[Json, Document]]) -> dict[str, HeldTool]:
    """Made before the reply begins, so that a tool that can't be guaranteed is refused."""
    held, deadline = {}, time.thread_time() + _HELD_SECONDS
    for tool, document in tools:
        if time.thread_time() > deadline:
            raise TooBig("has too many strict tools with rules that are costly to enforce")
        constraint = for_schema(call_schema(fields, [tool], several=False), "tools")
        held[tool["function"]["name"]] = HeldTool(document, constraint)
    return held


@within_limits("tools")
def call_schema(fields: Fields, tools: list[Json], *, several: bool) -> Json:
    """The engine's own `required` allows any amount of prose first, so a schema is used."""
    definitions, calls, fitter = {}, [], Fitter()
    for index, tool in enumerate(tools):
        function, place = tool["function"], f"#/$defs/tool{index}"
        parameters = function["parameters"]
        if parameters.keys() <= {"type", "properties"} and not parameters.get("properties"):
            parameters = _NO_PARAMETERS
        elif parameters.keys().isdisjoint(("anyOf", "oneOf", "allOf", "$ref")):
            parameters = parameters | {"type": "object"}
        fitted = fitter.fit(parameters, strict=function["strict"])
        screen_rules(fitted.report, fields, "tools")
        definitions[f"tool{index}"] = _moved(fitted.schema, place)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": function["name"]}, "arguments": {"$ref": place}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    one = {"anyOf": calls}
    shape: Json = {"type": "array", "items": one, "minItems": 1} if several else one
    return shape | {"$defs": definitions}


def call_or_answer_schema(fields: Fields, tools: list[Json], answer: Json) -> Json:
    """With a format of its own, the engine would allow no call."""
    calls, place = call_schema(fields, tools, several=False), "#/$defs/answer"
    definitions = calls["$defs"] | {"answer": _moved(answer, place)}
    return {"anyOf": [*calls["anyOf"], {"$ref": place}], "$defs": definitions}


def _moved(schema: Any, place: str) -> Any:
    """The schema with its references following it to `place`."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {name: _moved(value, place) for name, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = place + target[1:]
    return moved


def _tool(item: Fields) -> Json:
    item.choice("type", ("function",), "function")
    function = item.child("function")
    if not (name := function.text("name", None)):
        raise function.bad("name", "must not be empty")
    return {
        "type": "function",
        "function": {
            "name": name,
            "description": function.text("description"),
            "parameters": function.child("parameters").values
            or {"type": "object", "properties": {}},
            "strict": function.flag("strict"),
        },
    }


def _named_choice(choice: Fields, tools: list[Json]) -> tuple[str, list[Json]]:
    if choice.choice("type", ("function", "allowed_tools"), "function") == "function":
        mode, wanted = "required", [choice]
    else:
        allowed = choice.child("allowed_tools")
        mode = allowed.choice("mode", ("auto", "required"), "auto")
        wanted = list(allowed.children("tools"))
    by_name = {tool["function"]["name"]: tool for tool in tools}
    chosen = {}
    for item in wanted:
        name = item.child("function").text("name", None)
        if name not in by_name:
            known = ", ".join(by_name)[:500] or "none"
            raise item.bad("function", f"names '{name[:80]}', but the tools are: {known}")
        chosen[name] = by_name[name]
    return mode, list(chosen.values())
