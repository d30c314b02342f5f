"""Where Drover keeps managed engines and converted models."""

import os
from pathlib import Path

from serve_app.config.variables import YES, variable


def drover_home() -> Path:
    if home := variable("DROVER_HOME"):
        return Path(home).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "drover"


def offline() -> bool:
    """Whether the operator has asked that nothing touch the network."""
    return variable("DROVER_OFFLINE").lower() in YES
