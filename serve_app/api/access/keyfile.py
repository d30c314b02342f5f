"""The YAML file of named API keys. No message here quotes its text, which is secret."""

import hashlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml
from pydantic import Field, ValidationError, ValidationInfo, field_validator

from serve_app.config.settings import KeyPath, Settings, dotted, problems
from serve_app.config.text import read_text
from serve_app.config.units import Count, Names, Number, Text, Tokens
from serve_app.errors import ConfigError

VERSION = "2"
S = TypeVar("S", bound=Settings)
_PLACEHOLDER = re.compile(r"\$\{\w[^}]*\}|^\$\(\w+\)$|^\$[A-Z_]+$")
_NULLS = ("null", "Null", "NULL", "~")
# A bare `models:` may be a list whose last entry was removed, which must not allow every model.
_ABSENT = {"models": _NULLS} | dict.fromkeys(
    ("requests_per_minute", "max_concurrent", "tokens_per_day", "expires", "admin", "weight"),
    (*_NULLS, ""),
)
_REPEATED = object()
"""The entry under which a mapping notes the line of a field that it has twice."""


def hash_of(secret: bytes) -> str:
    """Its first half is the tenant of saved prompt caches, so this must never change."""
    return hashlib.sha256(b"drover tenant\0" + secret).hexdigest()


class KeyEntry(Settings):
    name: Text
    """Shown in logs, metrics and usage."""
    hash: Text | None = None
    """What `drover keys create` stores in place of the key."""
    key: Text | None = Field(default=None, validate_default=True)
    """What the client sends. Needed unless there is a `hash`."""
    models: Names | None = None
    """The models that it may use, by name or alias. By default all."""
    requests_per_minute: Number | None = Field(default=None, gt=0)
    """The sustained rate. A minute's worth may come at once."""
    max_concurrent: Count | None = Field(default=None, ge=1)
    """Requests running or waiting at once."""
    tokens_per_day: Tokens | None = Field(default=None, ge=1)
    """Prompt and generated tokens together, from midnight UTC."""
    expires: datetime | None = None
    """When it stops working. A date alone means its start, and the default time zone is UTC."""
    admin: bool = False
    """It sees every key's usage, and may add and remove models."""
    weight: Number = Field(default=1, ge=0.001, le=1000)
    """Its [share of a busy model](sharing.md#keys), beside other keys' weights."""

    @property
    def digest(self) -> str:
        return self.hash or hash_of((self.key or "").encode())

    @field_validator("expires", mode="before")
    @classmethod
    def _in_utc(cls, value: object) -> datetime | None:
        try:  # Pydantic would take a number, such as 30, for seconds since 1970.
            when = None if value is None else datetime.fromisoformat(str(value).strip())
        except ValueError:
            raise ValueError("write this like 2027-03-01 or 2027-03-01T18:00") from None
        return when.replace(tzinfo=UTC) if when and not when.tzinfo else when

    @field_validator("hash")
    @classmethod
    def _is_a_hash(cls, value: str | None) -> str | None:
        if value and not re.fullmatch(r"[0-9a-f]{64}", value):
            raise ValueError("this is not what `drover keys create` wrote; a key goes under `key`")
        return value

    @field_validator("key")
    @classmethod
    def _fits_a_header(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is None:
            if info.data.get("hash", "refused") is None:
                raise ValueError("this key is required, unless there is a `hash`")
            return None
        if info.data.get("hash"):
            raise ValueError("set this or `hash`, not both")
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
    version: Literal["1", "2"] = "1"
    """`drover keys` writes 2, in which the list may be empty."""
    keys: tuple[KeyEntry, ...]


@dataclass(frozen=True)
class KeyList:
    entries: tuple[KeyEntry, ...]
    faults: tuple[str, ...]
    """One for each entry that is disabled because it is wrong."""


class Loader(yaml.BaseLoader):
    """Keeps every scalar a string, so that a key such as 0123 or 1e5 stays as typed."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[Any, Any] = super().construct_mapping(node, deep)
        seen = set()
        for name, value in node.value:
            if name.value in seen:
                mapping[_REPEATED] = name.start_mark.line + 1
            seen.add(name.value)
            if value.value in _ABSENT.get(name.value, ()) and value.style is None:
                mapping.pop(name.value, None)
        return mapping


def read_keys(path: Path) -> KeyList:
    """Raises ConfigError if the file as a whole is wrong, or if all of its entries are."""
    document = read_document(path)
    listed = document.get("keys") if isinstance(document, dict) else None
    if not isinstance(listed, list) or not (listed or document.get("version") == VERSION):
        raise ConfigError(
            f"{path} holds no keys; it needs a list under `keys:`, each with `name` and `key`"
        )
    _checked(KeyFile, document | {"keys": []}, path, ())
    entries: dict[str, KeyEntry] = {}
    faults = []
    for place, fields in enumerate(listed):
        try:
            entry = _checked(KeyEntry, fields, path, ("keys", place))
            if (first := entries.setdefault(entry.digest, entry)) is not entry:
                raise ConfigError(f"{path}: keys.{place}: '{first.name}' has the same key")
        except ConfigError as error:
            name = fields.get("name") if isinstance(fields, dict) else None
            which = f"the key {name!r}" if name and isinstance(name, str) else "this key"
            faults.append(f"{error.message}; {which} is disabled")
    if faults and not entries:
        raise ConfigError("\n".join(faults))
    return KeyList(tuple(entries.values()), tuple(faults))


def _checked(kind: type[S], fields: object, path: Path, at: KeyPath) -> S:
    if isinstance(fields, dict) and _REPEATED in fields:
        raise ConfigError(f"{path}:{fields[_REPEATED]}: this field is given twice; remove one")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        found = [f"{_place((*at, *where))}: {text}" for where, text in problems(kind, error)]
        raise ConfigError(f"{path}: {'; '.join(found)}") from None


def _place(where: KeyPath) -> str:
    # An unknown field may be a secret: YAML reads `{key:sk-1}`, with no space, as one name.
    known = {*KeyFile.model_fields, *KeyEntry.model_fields}
    return dotted(tuple(p if isinstance(p, int) or p in known else "?" for p in where))


def read_document(path: Path) -> Any:
    try:
        documents = list(filter(None, yaml.load_all(read_text(path), Loader)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "this is not valid YAML; look for unpaired quotes, tabs, no-break spaces or ```"
        raise ConfigError(f"{path}:{line}: {advice}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} holds control characters; save it as plain text") from None
    if len(documents) > 1:
        raise ConfigError(f"{path} is divided by `---`; put every key in one list under `keys:`")
    return documents[0] if documents else None
