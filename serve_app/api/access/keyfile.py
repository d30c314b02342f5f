"""The YAML file of named API keys. No message here quotes its text, which is secret."""

import re
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, ValidationError, field_validator

from serve_app.config.settings import KeyPath, Settings, dotted, problems
from serve_app.config.text import read_text
from serve_app.config.units import Count, Names, Number, Text
from serve_app.errors import ConfigError

_PLACEHOLDER = re.compile(r"\$\{\w[^}]*\}|^\$\(\w+\)$|^\$[A-Z_]+$")
_NULLS = ("null", "Null", "NULL", "~")
# A bare `models:` may be a list whose last entry was removed, which must not allow every model.
_ABSENT = {"models": _NULLS, "requests_per_minute": (*_NULLS, ""), "max_concurrent": (*_NULLS, "")}


class KeyEntry(Settings):
    name: Text
    """Shown in logs and metrics."""
    key: Text
    """What the client sends."""
    models: Names | None = None
    """The models that it may use, by name or alias. By default all."""
    requests_per_minute: Number | None = Field(default=None, gt=0)
    """The sustained rate. A minute's worth may come at once."""
    max_concurrent: Count | None = Field(default=None, ge=1)
    """Requests running or waiting at once."""

    @field_validator("key")
    @classmethod
    def _fits_a_header(cls, value: str) -> str:
        value = value.strip()
        if not (value and value.isascii() and value.isprintable()):
            raise ValueError("use printable ASCII only; look for curly quotes or invisible spaces")
        if value.lower() in ("null", "none", "~"):
            raise ValueError("this looks like a missing value; write the key itself")
        if _PLACEHOLDER.search(value):
            raise ValueError(
                "this looks like a variable that was not expanded; write the key itself"
            )
        return value

    @field_validator("models", mode="before")
    @classmethod
    def _names_some(cls, value: object) -> object:
        if value in ("", []):
            raise ValueError("this names no model; list some, or remove the field to allow all")
        if "*" in (value if isinstance(value, list) else [value]):
            raise ValueError("there are no wildcards; remove the field to allow all models")
        return value


class KeyFile(Settings):
    version: Literal["1"] = "1"
    keys: tuple[KeyEntry, ...]


class _Loader(yaml.BaseLoader):
    """Keeps every scalar a string, so that a key such as 0123 or 1e5 stays as typed."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for name, _ in node.value:
            if str(name.value) in seen:
                raise yaml.MarkedYAMLError(problem="repeated", problem_mark=name.start_mark)
            seen.add(str(name.value))
        mapping = super().construct_mapping(node, deep)
        for name, value in node.value:
            if value.value in _ABSENT.get(name.value, ()) and value.style is None:
                del mapping[name.value]
        return mapping


def read_keys(path: Path) -> tuple[KeyEntry, ...]:
    document = _document(path)
    if not isinstance(document, dict) or not document.get("keys"):
        raise ConfigError(
            f"{path} holds no keys; it needs a list under `keys:`, each with `name` and `key`"
        )
    try:
        entries = KeyFile.model_validate(document).keys
    except ValidationError as error:
        lines = [f"{path}: {_place(where)}: {text}" for where, text in problems(KeyFile, error)]
        raise ConfigError("\n".join(lines)) from None
    owners: dict[str, str] = {}
    for entry in entries:
        if entry.key in owners:
            raise ConfigError(
                f"{path}: '{owners[entry.key]}' and '{entry.name}' have the same key; change one"
            )
        owners[entry.key] = entry.name
    return entries


def _place(where: KeyPath) -> str:
    # An unknown field may be a secret: YAML reads `{key:sk-1}`, with no space, as one name.
    known = {*KeyFile.model_fields, *KeyEntry.model_fields}
    return dotted(tuple(p if isinstance(p, int) or p in known else "?" for p in where))


def _document(path: Path) -> Any:
    try:
        documents = list(filter(None, yaml.load_all(read_text(path), _Loader)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = (
            "this field is given twice; remove one"
            if error.problem == "repeated"
            else "this is not valid YAML; look for unpaired quotes, tabs, no-break spaces or ```"
        )
        raise ConfigError(f"{path}:{line}: {advice}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} holds control characters; save it as plain text") from None
    if len(documents) > 1:
        raise ConfigError(f"{path} is divided by `---`; put every key in one list under `keys:`")
    return documents[0] if documents else None
