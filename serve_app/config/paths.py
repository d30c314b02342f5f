"""Paths and URLs as people type them."""

import os
import re
from pathlib import Path

SCHEME = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)


def absolute(path: str | Path) -> Path:
    """Expand `~` and make absolute. An unknown `~name` stays as it is, where pathlib raises."""
    # Not resolved: llama.cpp finds the other shards by the link's name, not the blob's.
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def redacted(source: str | Path) -> str:
    """A source as it may be logged: a URL loses its user, password, query and fragment."""
    text = str(source).strip()
    if not (scheme := SCHEME.match(text)):
        return text
    rest = text[scheme.end() :]
    # A password may hold an unescaped / or ?, so it is taken to run to the last @.
    rest = re.sub(r"^(?=.*@)(?:[^/?#@]*:(?!\d+[/?#]).*@|[^/?#]*@)", "", rest, flags=re.DOTALL)
    return scheme[0] + re.split(r"[?#]", rest)[0]
