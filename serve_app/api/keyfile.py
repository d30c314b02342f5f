"""The YAML file of named API keys. No message here quotes its text, which is secret."""

from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, ValidationError, field_validator

from serve_app.config.settings import KeyPath, Settings, dotted, problems
from serve_app.config.text import read_text
from serve_app.config.units import Count, Number, Text, Texts
from serve_app.errors import ConfigError


class KeyEntry(Settings):
    name: Text
    """Shown in logs and metrics."""
    key: Text
    """What the client sends."""
    models: Texts | None = None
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
        return super().construct_mapping(node, deep)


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
        return yaml.load(read_text(path), _Loader)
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
