"""Where Drover keeps managed engines and converted models."""

import os
from pathlib import Path


def drover_home() -> Path:
    if home := os.environ.get("DROVER_HOME"):
        return Path(home).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "drover"


def offline() -> bool:
    """Whether the operator has asked that nothing touch the network."""
    return os.environ.get("DROVER_OFFLINE", "").strip().lower() in {"1", "true", "yes", "on"}
