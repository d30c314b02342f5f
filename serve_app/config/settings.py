"""The base of every settings model, and validation errors turned into advice."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Self, get_args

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
    found = []
    for item in error.errors():
        path = item["loc"]
        if item["type"] == "extra_forbidden":
            text = unknown_key(str(path[-1]), _model_at(model, path[:-1]).model_fields)
        elif item["type"] == "missing":
            text = "this key is required"
        else:
            text = item["msg"].removeprefix("Value error, ").removeprefix("Input ")
        found.append((path, text))
    return found


def _model_at(model: type[BaseModel], path: KeyPath) -> type[BaseModel]:
    for part in path:
        if field := model.model_fields.get(str(part)):
            model = _model_in(field.annotation) or model
    return model


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
