"""Typed reading of a JSON object, with errors that name the field. Null means absent."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from serve_app.api.body import Json
from serve_app.errors import BadRequest

INT_MAX = 2**31 - 1
_MOST_FIELDS = 200


class Fields:
    __slots__ = ("ignored", "path", "values")

    def __init__(self, values: Any, path: str = "", ignored: set[str] | None = None) -> None:
        if not isinstance(values, dict):
            raise BadRequest(f"'{path}' must be an object.", param=path)
        self.values: Json = values
        self.path = path
        self.ignored = set() if ignored is None else ignored
        """What the whole request asks for and does not get, for a header of the reply."""

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def where(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def bad(self, name: str, problem: str, code: str | None = None) -> BadRequest:
        return BadRequest(f"'{self.where(name)}' {problem}.", param=self.where(name), code=code)

    def unsupported(self, name: str, advice: str) -> BadRequest:
        return self.bad(name, f"is not supported: {advice}", "unsupported_parameter")

    def ignore(self, name: str) -> None:
        """Note a hint or a built-in tool that is left out."""
        self.ignored.add(self.where(name))

    def ignore_all_but(self, *honoured: str) -> None:
        for name in self.values.keys() - set(honoured):
            if self.values[name]:
                self.ignore(name)

    def derived(self, values: Json) -> "Fields":
        """The same part of the same request, in another form."""
        return Fields(values, self.path, self.ignored)

    def need(self, name: str) -> Any:
        if name not in self:
            raise self.bad(name, "is required")
        return self.values[name]

    def text(self, name: str, default: str | None = "") -> str:
        """With a default of None, the field is required."""
        value = self.need(name) if default is None or name in self else default
        if not isinstance(value, str):
            raise self.bad(name, "must be a string")
        return value

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.text(name, default)
        if value not in choices and value != default:
            raise self.bad(name, f"must be one of {', '.join(choices)}, not '{value[:80]}'")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.values.get(name)
        if not isinstance(value, bool | None):
            raise self.bad(name, "must be true or false")
        return default if value is None else value

    def number(self, name: str, low: float, high: float) -> float | None:
        value: float | None = self.values.get(name)
        if value is not None and not (type(value) in (int, float) and low <= value <= high):
            raise self.bad(name, f"must be a number from {low:g} to {high:g}")
        return value

    def integer(self, name: str, low: int, high: int = 2**64) -> int | None:
        value = self.values.get(name)
        if value is None:
            return None
        if not (type(value) in (int, float) and low <= value <= high and value == int(value)):
            bounds = f"from {low} to {high}" if high < 2**64 else f"of at least {low}"
            raise self.bad(name, f"must be a whole number {bounds}")
        return int(value)

    def array(self, name: str, most: int | None = None) -> list[Any]:
        value = self.values[name] if name in self else []
        if not isinstance(value, list):
            raise self.bad(name, "must be an array")
        if most is not None and len(value) > most:
            raise self.bad(name, f"has {len(value)} items; the limit is {most}", "too_many_inputs")
        return value

    def texts(self, name: str, most: int) -> list[str]:
        """One string or an array of them."""
        value = self.values.get(name)
        items = [value] if isinstance(value, str) else self.array(name, most)
        if not all(isinstance(item, str) for item in items):
            raise self.bad(name, "must be a string or an array of strings")
        return items

    def child(self, name: str) -> "Fields":
        return Fields(self.values[name] if name in self else {}, self.where(name), self.ignored)

    def children(self, name: str, most: int | None = None) -> Iterator["Fields"]:
        for index, item in enumerate(self.array(name, most)):
            yield Fields(item, f"{self.where(name)}[{index}]", self.ignored)

    def screen(self, known: frozenset[str], refused: Mapping[str, str]) -> None:
        """Refuse what would change the answer and can't be honoured, and likely misspellings.

        Other fields are left out, since they are hints or a client's own.
        """
        if len(self.values) > _MOST_FIELDS:
            raise BadRequest(f"The body has more than {_MOST_FIELDS} fields.")
        for name, value in self.values.items():
            if name in known or value is None:
                continue
            if name in refused:
                if value:
                    raise self.unsupported(name, refused[name])
            elif len(name) < 40 and (meant := _meant(name, known)):
                raise self.bad(name, f"is unknown; did you mean '{meant}'", "unknown_parameter")
            elif value:
                self.ignore(name)


@lru_cache(maxsize=1024)
def _meant(name: str, known: frozenset[str]) -> str:
    return "".join(difflib.get_close_matches(name, known, 1, 0.88))
