"""Paths as people type them."""

import os
from pathlib import Path


def absolute(path: str | Path) -> Path:
    """As in a shell, the `~name` of an unknown user stays as it is. pathlib would raise."""
    # Not resolved: llama.cpp finds the other shards by the link's name, not the blob's.
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
