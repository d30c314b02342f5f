"""JSON Schema's keywords and types, as of draft 2020-12."""

from collections.abc import Hashable
from typing import Any

from serve_app.api.body import Json

Schema = Json | bool

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
LIMITS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")

OF_TYPE = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
    ),
    "array": (
        *("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains", "unevaluatedItems"),
    ),
    "string": ("pattern", "minLength", "maxLength", "format"),
    "number": (*LIMITS, "multipleOf"),
}
"""The rules that every value of another type meets."""
TYPE_OF_RULE = {name: kind for kind, names in OF_TYPE.items() for name in names}

COMBINING = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"}
)
"""The rules that apply other schemas to the same value."""
RULES = frozenset({"type", "enum", "const", *TYPE_OF_RULE, *COMBINING})
"""Any other keyword is only a remark."""
STATES = "$states"
"""In a fitted schema, the rules of a string that only a grammar of Drover's own can hold."""

HOLD_ONE = frozenset(
    {"not", "if", "then", "else", "items", "contains", "propertyNames", "additionalProperties"}
    | {"unevaluatedItems", "unevaluatedProperties"}
)
HOLD_LIST = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
HOLD_NAMED = frozenset({"properties", "patternProperties", "dependentSchemas"})

_PYTHON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _PYTHON_TYPES.get(type(value), "null")


def types_in(schema: Json) -> set[str]:
    """The types that `type` allows. Here, "number" always comes with "integer"."""
    given = schema.get("type", TYPES)
    kinds = {given} if isinstance(given, str) else set(given)
    return kinds | {"integer"} if "number" in kinds else kinds


def rules_in(schema: Json) -> set[str]:
    return schema.keys() & RULES


def remarks_in(schema: Json) -> Json:
    return {name: value for name, value in schema.items() if name not in RULES}


def parts_of(schema: Json) -> list[Schema]:
    """The schemas that its rules hold."""
    found = [schema[name] for name in HOLD_ONE.intersection(schema)]
    found += [each for name in HOLD_LIST.intersection(schema) for each in schema[name]]
    return found + [e for name in HOLD_NAMED.intersection(schema) for e in schema[name].values()]


def add_remark(schema: Json, text: str) -> None:
    schema["description"] = f"{schema.get('description') or ''} ({text})".strip()


def values_in(schema: Json) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def identity(value: Any) -> Hashable:
    """Equal for values that JSON calls equal: 1 and 1.0 are, but 1 and true are not."""
    if isinstance(value, dict):
        return frozenset((name, identity(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value
