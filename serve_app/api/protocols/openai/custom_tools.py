"""Tools whose input is free text. Templates know only functions, so each becomes one."""

import re

import orjson

from serve_app.api.body import Json, loads
from serve_app.api.parsing.fields import Fields

_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as text."}},
    "required": ["input"],
    "additionalProperties": False,
}
_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Whole characters of a JSON string. Half of a surrogate pair waits for what follows it.
_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u[dD][89abAB][0-9a-fA-F]{2}(?:\\u[0-9a-fA-F]{4}|(?=[^\\]|\\[^u]))'
    r"|\\u(?![dD][89abAB])[0-9a-fA-F]{4})*+",
)
_CONTROL = re.compile(r"[\x00-\x1f]")
_LONGEST_OPENING = 200


def as_function(tool: Fields) -> Json:
    description, form = tool.text("description"), tool.child("format")
    if form.choice("type", ("text", "grammar"), "text") == "grammar":
        grammar = form.child("grammar") if "grammar" in form else form
        syntax, definition = grammar.text("syntax", None), grammar.text("definition", None)
        description += f"\nThe text in `input` must follow this {syntax} grammar:\n{definition}"
        tool.ignore("format")
    name = tool.text("name", None)
    return {"name": name, "description": description.strip(), "parameters": _PARAMETERS}


def as_arguments(call: Fields) -> Json:
    return {"input": call.text("input", None)}


class InputReader:
    """Takes the input out of such a function's arguments, as they arrive."""

    def __init__(self) -> None:
        self._waiting: list[str] = []
        self._state = "before"

    def feed(self, piece: str) -> str:
        if self._state == "after":
            return ""
        self._waiting.append(piece)
        if self._state == "other":
            return ""
        text = "".join(self._waiting)
        if self._state == "before":
            if not (opening := _OPENING.match(text)):
                self._state = "other" if len(text) > _LONGEST_OPENING else "before"
                return ""
            text, self._state = text[opening.end() :], "inside"
        end = found.end() if (found := _CHARACTERS.match(text)) else 0
        self._waiting = [text[end:]]
        if text[end : end + 1] == '"':
            self._state = "after"
        escaped = _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text[:end])
        return str(loads(f'"{escaped}"'.encode()))

    def rest(self) -> str:
        """What is left at the end: all of it, if the model wrote arguments of another shape."""
        text, state, self._state = "".join(self._waiting), self._state, "after"
        if state in ("inside", "after"):
            return ""
        try:
            match loads(text.encode()):
                case {"input": str(given)}:
                    return given
        except orjson.JSONDecodeError:
            return ""  # Cut short, which the finish reason reports.
        return text


def input_in(arguments: str) -> str:
    reader = InputReader()
    return reader.feed(arguments) + reader.rest()
