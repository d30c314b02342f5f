"""A request's JSON format, and what becomes of a schema's rules that no engine enforces."""

from dataclasses import dataclass

from serve_app.api.body import Json
from serve_app.api.parsing.constraints import within_limits
from serve_app.api.parsing.fields import Fields
from serve_app.api.schemas.fitting import Fitted, Fitter
from serve_app.api.schemas.keywords import LIMITS
from serve_app.errors import BadRequest

# OpenAI's strict mode takes these, and a model that was told of them seldom breaks them. So they
# are served, and the finished reply is checked.
_CHECKED = {
    *LIMITS,
    "multipleOf",
    "pattern",
    "minLength",
    "maxLength",
    "maxItems",
    "format",
    "precision",
    "complexity",
}


@dataclass(frozen=True, slots=True)
class Format:
    fitted: Fitted
    strict: bool
    param: str


def _given_format(fields: Fields) -> tuple[Json | None, bool]:
    """The schema that the reply must follow, if any, and whether it is strict."""
    schema, strict = fields.child("json_schema").values if "json_schema" in fields else None, False
    if "response_format" in fields:
        form = fields.child("response_format")
        kind = form.choice("type", ("text", "json_object", "json_schema"), "text")
        holder = form.child("json_schema") if "json_schema" in form else form
        if kind != "text":
            schema, strict = holder.child("schema").values or schema or {}, holder.flag("strict")
    # Some builds take an empty schema for no constraint at all.
    return None if schema is None else schema or {"type": "object"}, strict


def read_format(fields: Fields) -> Format | None:
    schema, strict = _given_format(fields)
    if schema is None:
        return None
    param = "response_format" if "response_format" in fields else "json_schema"
    with within_limits(param):
        fitted = Fitter().fit(schema)
    if fitted.report.lost:
        raise _refusal(fitted.report.lost[0], "leave it out", param)
    screen_rules(fitted, fields, param, strict=strict)
    return Format(fitted, strict, param)


def screen_rules(fitted: Fitted, fields: Fields, param: str, *, strict: bool) -> None:
    """Refuses what a strict schema can't be held to, and else names what is not enforced."""
    report = fitted.report
    if not strict:
        fields.ignored.update(f"schema.{name}" for name in report.unenforced)
    elif rules := report.lost + [r for n, r in report.unenforced.items() if n not in _CHECKED]:
        raise _refusal(rules[0], "turn 'strict' off", param)


def _refusal(rule: str, remedy: str, param: str) -> BadRequest:
    return BadRequest(
        f"The engine can't enforce '{rule[:200]}' in the JSON schema. Simplify it, or {remedy} "
        "and check the reply yourself.",
        code="unsupported_parameter",
        param=param,
    )
