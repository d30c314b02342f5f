"""Field types that accept values the way people write them."""

import re
import shlex
from datetime import date
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE)
_TOKENS = re.compile(r"(\d+)\s*k", re.IGNORECASE)


def _not_a_flag(value: object) -> object:
    # YAML reads `yes` and `on` as true, which pydantic would take for 1.
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _tokens(value: object) -> object:
    if isinstance(value, str) and (match := _TOKENS.fullmatch(value.strip())):
        return int(match[1]) * 1024
    return _not_a_flag(value)


def parse_size(value: object) -> object:
    """Bytes from `512MiB`, `1Gi` or `20G` (powers of 1024), or `20GB` (powers of 1000)."""
    if not isinstance(value, str):
        return _not_a_flag(value)
    match = _SIZE.fullmatch(value.strip())
    if not match:
        raise ValueError(f"{value!r} is not a size; write it like 512MiB or 20GB")
    number, prefix, suffix = match.groups()
    base = 1000 if (suffix or "").lower() == "b" else 1024
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def human(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'bytes' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def _text(value: object) -> object:
    # YAML reads an alias such as 4 or a revision such as 1234567 as a number.
    return str(value) if isinstance(value, int) and not isinstance(value, bool) else value


def _one_or_many(value: object) -> object:
    if value is None:
        return ()
    return (value,) if isinstance(value, str | int | float | date) else value


def _listed(value: object) -> object:
    if isinstance(value, str) and "," in value:
        raise ValueError("write several as a list, in square brackets: [a, b]")
    return _one_or_many(value)


def name_fault(name: str) -> str | None:
    """Advice if the name has a pasted character that no client would type, or else None."""
    stray = next((c for c in name if not c.isprintable() or c in "“”"), None)
    return stray and f"remove the invisible character or curly quote U+{ord(stray):04X}"


def _typeable(name: str) -> str:
    if fault := name_fault(name):
        raise ValueError(fault)
    return name


def _words(value: object) -> object:
    if isinstance(value, str):
        return shlex.split(value)
    if isinstance(value, list | tuple):
        return [str(v) if type(v) in (int, float) else v for v in value]
    return () if value is None else value


Count = Annotated[int, BeforeValidator(_not_a_flag)]
Number = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
Tokens = Annotated[int, BeforeValidator(_tokens)]
Size = Annotated[int, BeforeValidator(parse_size), Field(ge=0)]
Text = Annotated[str, BeforeValidator(_text), Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_one_or_many)]
Names = Annotated[tuple[Annotated[Text, AfterValidator(_typeable)], ...], BeforeValidator(_listed)]
Words = Annotated[tuple[str, ...], BeforeValidator(_words)]
