"""Checks a finished reply against the schemas that its request called strict."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from serve_app.api.body import Json
from serve_app.api.parsing.tools import HeldTool
from serve_app.api.schemas.document import Document
from serve_app.api.schemas.validation import Undecided, Validator
from serve_app.errors import BadRequest

_SECONDS = 0.5


class Checker:
    """One reply's checks share a limit on time."""

    def __init__(self) -> None:
        self._validator = Validator(_SECONDS)

    def problem(self, document: Document, text: str) -> str:
        """Why the text does not pass, or nothing."""
        try:
            error = self._validator.error(document, json.loads(text, strict=False))
        except (ValueError, RecursionError):
            return "it is not whole JSON, perhaps because of a stop string"
        except Undecided as reason:
            return str(reason)
        return f"at {error.json_path[:200]}, {error.message[:300]}" if error else ""


@dataclass(frozen=True, slots=True)
class StrictSchemas:
    answer: Document | None
    tools: Mapping[str, Document]
    held: Mapping[str, HeldTool] = field(default_factory=dict)
    """The tools whose calls `HeldCalls` checks instead."""

    def holding(self, more: Mapping[str, HeldTool]) -> "StrictSchemas":
        tools = {name: document for name, document in self.tools.items() if name not in more}
        return StrictSchemas(self.answer, tools, {**self.held, **more})

    def check(self, message: Json) -> None:
        checker = Checker()
        for call in message.get("tool_calls", ()):
            function = call["function"]
            if document := self.tools.get(function["name"]):
                _refuse(checker.problem(document, function["arguments"] or "{}"), "tools")
        if self.answer and "tool_calls" not in message:
            _refuse(checker.problem(self.answer, message["content"]), "response_format")


def _refuse(problem: str, param: str) -> None:
    if problem:
        raise BadRequest(
            f"The model's reply does not pass its strict schema: {problem}. The engine can't "
            "enforce every rule, so state this one in the prompt and try again, or turn 'strict' "
            "off.",
            code="schema_violation",
            param=param,
        )
