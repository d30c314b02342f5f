"""Paths as people type them."""

import os
from pathlib import Path


def absolute(path: str | Path) -> Path:
    """Expand `~` and make absolute. An unknown `~name` stays as it is, where pathlib raises."""
    # Not resolved: llama.cpp finds the other shards by the link's name, not the blob's.
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
