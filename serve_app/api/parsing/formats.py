"""A request's JSON format, and what becomes of a schema's rules that no engine enforces."""

from dataclasses import dataclass

from serve_app.api.body import Json
from serve_app.api.parsing.constraints import within_limits
from serve_app.api.parsing.fields import Fields
from serve_app.api.schemas.fitting import Fitted, Fitter
from serve_app.api.schemas.report import Report
from serve_app.errors import BadRequest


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
        fitted = Fitter().fit(schema, strict=strict)
    if fitted.report.lost:
        raise _refusal(fitted.report.lost[0], "leave it out", param)
    screen_rules(fitted.report, fields, param)
    return Format(fitted, strict, param)


def screen_rules(report: Report, fields: Fields, param: str) -> None:
    """Refuses what a strict schema can't be held to, and names what is not enforced as it is."""
    if report.strict and (rules := [*report.lost, *report.unguaranteed.values()]):
        raise _refusal(rules[0], "turn 'strict' off", param)
    fields.ignored.update(f"schema.{name}" for name in report.narrowed.union(report.unenforced))


def _refusal(rule: str, remedy: str, param: str) -> BadRequest:
    return BadRequest(
        f"The engine can't enforce '{rule[:200]}' in the JSON schema. Simplify it, or {remedy} "
        "and check the reply yourself.",
        code="unsupported_parameter",
        param=param,
    )
