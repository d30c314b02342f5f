"""Has an engine keep numbers in their ranges, within a grammar that it makes itself.

Only that grammar leaves room for a model's reasoning. Its converter knows no range of decimals,
and puts quotes around a pattern. But it gives each repeated group of a pattern a rule without
quotes, named after the pattern's place, and it follows a `$ref` to any rule that already has the
reference's name. So the ranges are groups in one pattern, which is converted first and which no
reply can reach. A build that names its rules otherwise follows the references to plain numbers.
"""

from typing import Any

import orjson

from serve_app.api.body import Json
from serve_app.api.schemas.digits import Range, Unspellable, range_of
from serve_app.api.schemas.gbnf import kinds_of, needs_digits
from serve_app.api.schemas.keywords import HOLD_LIST, STATES, remarks_in
from serve_app.api.schemas.references import follow

_LONGEST_RANGE, _LONGEST_PATTERN = 20_000, 200_000
_DEEPEST_START = 20
_NAME = "droverDigits"
_POINTER = f"#/$defs/{_NAME}"
# Groups are numbered as they first end. The first is every repeat's within a range, and the second
# matches nothing.
_FIXED = ("[0-9]", "[b-a]")
_UNLIKELY = "\U0010ffff"
_HOLD_NAMED = ("properties", "$defs", "definitions")


def with_ranges(schema: Json) -> Json | None:
    """The fitted schema as an engine needs it, or None if it takes a grammar of Drover's own."""
    ranges = _Ranges()
    try:
        rewritten = ranges.rewritten(schema)
    except Unspellable:
        return None
    if not ranges.groups:
        return schema
    dead_end = _dead_end(schema, schema, _DEEPEST_START)
    # A client's own reference of this name could lead a reply to where no token fits.
    if not dead_end or _NAME.encode() in orjson.dumps(schema):
        return None
    pattern = "".join(f"{each}{{1}}" for each in (*_FIXED, *ranges.groups))
    added: Json = {_NAME: {"type": "string", "pattern": f"^{pattern}$"}}
    added[f"{_NAME}-2"] = {"const": _UNLIKELY}
    added |= {f"{_NAME}-{number}": {"type": kind} for number, kind in ranges.groups.values()}
    folders = {name: rewritten.pop(name) for name in _HOLD_NAMED[1:] if name in rewritten}
    return {"anyOf": [dead_end, rewritten]} | folders | {"$defs": folders.get("$defs", {}) | added}


class _Ranges:
    def __init__(self) -> None:
        self.groups: dict[str, tuple[int, str]] = {}
        """Each spelling's number and type."""
        self._texts: dict[Range, str] = {}
        self._length = 0

    def rewritten(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        # Some builds take a property of this name for a reference, and refuse the schema.
        if STATES in schema or "$ref" in schema.get("properties", ()):
            raise Unspellable
        copy = dict(schema)
        for name, held in schema.items():
            if name in _HOLD_NAMED:
                copy[name] = {key: self.rewritten(each) for key, each in held.items()}
            elif name in HOLD_LIST:
                copy[name] = [self.rewritten(each) for each in held]
            elif name in ("items", "additionalProperties"):
                copy[name] = self.rewritten(held)
        kinds = kinds_of(schema)
        if not any(needs_digits(schema, kind) for kind in kinds):
            return copy
        own = {name: value for name, value in copy.items() if name not in _HOLD_NAMED[1:]}
        forms = [
            self._reference(schema, kind) if needs_digits(schema, kind) else own | {"type": kind}
            for kind in kinds
        ]
        return remarks_in(copy) | {"anyOf": forms}

    def _reference(self, schema: Json, kind: str) -> Json:
        if (found := range_of(schema, kind)) not in self._texts:
            self._texts[found] = found.spelled(_inline)
            self._length += len(self._texts[found])
            if self._length > _LONGEST_PATTERN:
                raise Unspellable
        fresh = len(_FIXED) + len(self.groups) + 1, kind
        return {"$ref": f"{_POINTER}-{self.groups.setdefault(self._texts[found], fresh)[0]}"}


def _inline(text: str) -> str:
    if len(text) > _LONGEST_RANGE:
        raise Unspellable
    return text


def _dead_end(root: Json, schema: Any, depth: int) -> Json | None:
    """A schema with the pattern in it. It begins as `schema` may, and then matches nothing."""
    if not isinstance(schema, dict) or not depth or "enum" in schema or "const" in schema:
        return None
    if "$ref" in schema:
        return _dead_end(root, follow(root, schema["$ref"].split("/")[1:]), depth - 1)
    if "anyOf" in schema:
        # Trying every branch could take as long as the references multiply.
        branch = next((b for b in schema["anyOf"] if b.keys() & {"$ref", "properties"}), None)
        return _dead_end(root, branch, depth - 1)
    names = schema.get("properties") or ["any"] * bool(schema.get("additionalProperties"))
    if names and "object" in kinds_of(schema):
        required = set(schema.get("required", ()))
        first = min(names, key=lambda name: name not in required)
        # Properties are converted in this order, but the required one is written first.
        both = {first + _UNLIKELY: {"$ref": _POINTER}, first: {"$ref": f"{_POINTER}-2"}}
        return {"type": "object", "properties": both, "required": [first]}
    if "array" not in kinds_of(schema) or schema.get("maxItems") == 0:
        return None
    item = _dead_end(root, (schema.get("prefixItems") or [schema.get("items")])[0], depth - 1)
    return item and {"type": "array", "prefixItems": [item]}
