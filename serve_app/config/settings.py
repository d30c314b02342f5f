"""The base of every settings model, and validation errors turned into advice."""

import difflib
from collections.abc import Iterable, Mapping
from datetime import date
from types import NoneType, UnionType
from typing import Any, Self, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from serve_app.errors import ConfigError

KeyPath = tuple[str | int, ...]
_SECRETS = {"api_key": "DROVER_API_KEYS", "api_keys": "DROVER_API_KEYS", "hf_token": "HF_TOKEN"}


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any] | None) -> Self:
        try:
            return cls.model_validate(values or {})
        except ValidationError as error:
            lines = [f"{dotted(path)}: {text}" for path, text in problems(cls, error)]
            raise ConfigError("\n".join(lines)) from None


def dotted(path: KeyPath) -> str:
    return ".".join(str(part) for part in path) or "args"


def unknown_key(key: str, known: Iterable[str]) -> str:
    if key.lower() in _SECRETS:
        return f"secrets do not belong in a config, which Serve logs; set {_SECRETS[key.lower()]}"
    names = sorted(known)
    if close := difflib.get_close_matches(key.lower(), names, n=1):
        return f"unknown key; did you mean '{close[0]}'?"
    return f"unknown key; the known ones are {', '.join(names)}"


def problems(model: type[BaseModel], error: ValidationError) -> list[tuple[KeyPath, str]]:
    """Each fault with its key. Values are left out, since one may be a misplaced secret."""
    found: dict[KeyPath, str] = {}
    for item in error.errors():
        path = _keys_in(model, item["loc"])
        if item["type"] == "extra_forbidden":
            text = unknown_key(str(path[-1]), _model_at(model, path[:-1]).model_fields)
        elif item["type"] == "missing":
            text = "this key is required"
        elif item["type"] == "string_type" and isinstance(item["input"], int | float | date):
            text = "YAML does not read this as text; put the value in quotes"
        else:
            text = item["msg"].removeprefix("Value error, ").removeprefix("Input ")
        found.setdefault(path, text)
    return list(found.items())


def _keys_in(model: type[BaseModel], location: KeyPath) -> KeyPath:
    """An error's location without the type names that pydantic inserts after a union field."""
    keys: KeyPath = ()
    parts = iter(location)
    for part in parts:
        field = _model_at(model, keys).model_fields.get(str(part))
        keys += (part,)
        is_union = field and get_origin(field.annotation) in (Union, UnionType)
        if field and is_union and sum(t is not NoneType for t in get_args(field.annotation)) > 1:
            next(parts, None)
    return keys


def _model_at(model: type[BaseModel], path: KeyPath) -> type[BaseModel]:
    for part in path:
        if field := model.model_fields.get(str(part)):
            model = _model_in(field.annotation) or model
    return model


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
