"""Reads a checkpoint's JSON and text files, with errors that name the file and the field."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from serve_app.config.text import read_text
from serve_app.errors import ConfigError, ModelError
from serve_app.store.convert.errors import damaged, quoted, unsupported

LFS_POINTER = "version https://git-lfs"


class JsonFields(BaseModel):
    """The fields that the converter reads. A file may hold any others."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), allow_inf_nan=False)


R = TypeVar("R", bound=JsonFields)


def lfs_pointer(file: str) -> ModelError:
    return damaged(file, "is a Git LFS pointer, not the file itself (`git lfs pull` fetches it)")


def text(folder: Path, file: str) -> str:
    try:
        content = read_text(folder / file)
    except ConfigError as error:
        raise damaged(file, f"is unreadable ({error.message})") from None
    if content.startswith(LFS_POINTER):
        raise lfs_pointer(file)
    return content


def document(folder: Path, file: str) -> Any:
    if not (folder / file).exists():
        raise unsupported(f"it has no {file}")
    try:
        return json.loads(text(folder, file))
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"is not valid JSON ({error})") from None


def parsed(kind: type[R], content: Any, file: str) -> R:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
    where = quoted(".".join(map(str, problem["loc"]))) if problem["loc"] else "the content"
    if problem["type"] == "missing":
        raise unsupported(f"{file} lacks {where}")
    found, rule = quoted(problem["input"]), problem["msg"].replace("Input should", "it must")
    raise unsupported(f"{where} in {file} is {found} ({rule})")


def required(kind: type[R], folder: Path, file: str) -> R:
    return parsed(kind, document(folder, file), file)


def optional(kind: type[R], folder: Path, file: str) -> R:
    """The file's fields, or the defaults where there is no such file."""
    return required(kind, folder, file) if (folder / file).exists() else kind()
