"""What holds a reply to a form: a grammar or a schema, within what an engine can afford."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from serve_app.api.body import Json
from serve_app.api.grammars.bounding import bounded
from serve_app.api.grammars.remainder import remainder
from serve_app.api.grammars.rules import Malformed, TooCostly
from serve_app.api.parsing.conversation import is_prefilled
from serve_app.api.parsing.fields import Fields
from serve_app.api.schemas.affording import Affording
from serve_app.api.schemas.budget import MOST_BYTES, TooBig
from serve_app.errors import BadRequest

TOO_COMPLEX = "too_complex"


def read_grammar(fields: Fields, *, has_format: bool) -> Json:
    if not (grammar := fields.text("grammar")):
        return {}
    if has_format:
        raise fields.bad("grammar", "can't be combined with a JSON format")
    with within_limits("grammar"):
        if len(grammar.encode()) > MOST_BYTES:
            raise TooBig(f"has over {MOST_BYTES // 2**20} MiB")
        try:
            return {"grammar": bounded(grammar)}
        except Malformed as error:
            raise fields.bad("grammar", str(error)) from None


def for_schema(schema: Json, param: str) -> Json:
    """The engine's field for a fitted schema."""
    with within_limits(param):
        return Affording().constraint(schema)


def constrained_chat(body: Json, constraint: Json) -> Json:
    """The engine's chat request, with the field that `for_schema` gave."""
    body = body | constraint
    if "json_schema" in body:
        schema = {"name": "reply", "schema": body["json_schema"]}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif not is_prefilled(body["messages"]):
        # A grammar leaves no room for reasoning or a template's marks. The engine puts those into
        # the prompt if it continues an answer, though not an empty one.
        body["messages"] = [*body["messages"], {"role": "assistant", "content": "\n"}]
        body |= {"continue_final_message": True, "add_generation_prompt": False, "echo": False}
    elif isinstance(begun := body["messages"][-1]["content"], str) and begun.strip():
        # An engine begins a grammar at its root. After prose, that is right.
        with suppress(Malformed, TooCostly):
            body["grammar"] = remainder(body["grammar"], begun.lstrip())
    return body


@contextmanager
def within_limits(param: str) -> Iterator[None]:
    try:
        yield
    except TooBig as error:
        raise BadRequest(f"'{param}' {error}. Shorten it.", code=TOO_COMPLEX, param=param) from None
    except TooCostly as error:
        raise BadRequest(
            f"'{param}' would hold up the model's other requests: its grammar {error}. Give it "
            "fewer alternatives or optional parts, and repeat nothing that itself repeats.",
            code=TOO_COMPLEX,
            param=param,
        ) from None
