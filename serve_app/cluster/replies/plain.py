"""Drover's objects as plain data, which another release can read.

A reader passes over the fields that it does not know, and takes the default for those that are
missing. So adding a field with a default needs no new version.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from serve_app import errors
from serve_app.errors import DroverError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")
Plain = dict[str, Any]
_ERROR_FIELDS = ("code", "param", "retry_after_s")


def to_plain(value: "DataclassInstance") -> Plain:
    """For a dataclass whose fields are plain."""
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def from_plain(kind: type[T], plain: Mapping[str, Any]) -> T:
    return kind(**{name: plain[name] for name in kind.__dataclass_fields__ if name in plain})


def error_to_plain(error: DroverError) -> Plain:
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    named = {"kind": kind.__name__, "status": error.status, "message": error.message}
    return named | {name: getattr(error, name) for name in _ERROR_FIELDS}


def error_from_plain(plain: Mapping[str, Any]) -> DroverError:
    error: DroverError = getattr(errors, plain["kind"], DroverError)(plain["message"])
    vars(error).update({name: plain[name] for name in _ERROR_FIELDS})
    if error.status != plain["status"]:
        error.status = plain["status"]  # Its kind is of a later release.
    return error
