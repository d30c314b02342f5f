"""JSON schemas without what makes an engine refuse its grammar, or quietly run with none."""

from typing import Any

from serve_app.api.body import Json
from serve_app.api.request.patterns import MOST_REPEATS, spelled_out

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_BOUNDS = {"maxLength": 1999, "minLength": 1999, "maxItems": MOST_REPEATS, "minItems": MOST_REPEATS}
# Patterns are parsed on the event loop that relays every stream.
_PATTERN_BUDGET = 50_000


class Fitter:
    """Fits one request's schemas. What it takes out goes into the `description` beside it."""

    def __init__(self) -> None:
        self.lost: list[str] = []
        """What could not be kept, other than upper bounds."""
        self._budget = _PATTERN_BUDGET

    def fit(self, schema: Any, *, patterns: bool = True) -> Any:
        """Without `patterns`, these are only described, as the client spelled them."""
        if isinstance(schema, list):
            return [self.fit(item, patterns=patterns) for item in schema]
        if not isinstance(schema, dict):
            return schema
        fitted: Json = {}
        notes = []
        for name, value in schema.items():
            if name in _SCHEMAS:
                fitted[name] = self.fit(value, patterns=patterns)
            elif name in _NAMED_SCHEMAS and isinstance(value, dict):
                fitted[name] = {k: self.fit(v, patterns=patterns) for k, v in value.items()}
            elif name == "pattern" and isinstance(value, str):
                notes.append(f"{name}: {value}")
                if patterns and (spelling := self._spell(value)):
                    fitted[name] = spelling
                else:
                    self.lost.append(notes[-1])
            elif name in _BOUNDS and isinstance(value, int | float) and value > _BOUNDS[name]:
                notes.append(f"{name}: {value}")
                if name.startswith("min"):
                    self.lost.append(notes[-1])
            else:
                fitted[name] = value
        if notes:
            fitted["description"] = (
                f"{schema.get('description') or ''} ({'; '.join(notes)})".strip()
            )
        return fitted

    def _spell(self, pattern: str) -> str | None:
        self._budget -= len(pattern) + 10
        return spelled_out(pattern) if self._budget >= 0 else None
