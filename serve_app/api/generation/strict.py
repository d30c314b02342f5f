"""Checks a finished reply against the schemas that its request called strict."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from serve_app.api.body import Json
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.validation import Undecided, Validator
from serve_app.errors import BadRequest

_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class StrictSchemas:
    answer: Document | None
    tools: Mapping[str, Document]

    def check(self, message: Json) -> None:
        validator = Validator(_SECONDS)
        for call in message.get("tool_calls", ()):
            function = call["function"]
            if document := self.tools.get(function["name"]):
                _check(validator, document, function["arguments"] or "{}", "tools")
        if self.answer and "tool_calls" not in message:
            _check(validator, self.answer, message["content"], "response_format")


def _check(validator: Validator, document: Document, text: str, param: str) -> None:
    try:
        error = validator.error(document, json.loads(text, strict=False))
    except (ValueError, RecursionError):
        problem = "it is not whole JSON, perhaps because of a stop string"
    except Undecided as reason:
        problem = str(reason)
    else:
        if not error:
            return
        problem = f"at {error.json_path[:200]}, {error.message[:300]}"
    raise BadRequest(
        f"The model's reply does not pass its strict schema: {problem}. The engine can't enforce "
        "every rule, so state this one in the prompt and try again, or turn 'strict' off.",
        code="schema_violation",
        param=param,
    )
