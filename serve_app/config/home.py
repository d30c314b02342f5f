"""Where Drover keeps engines, converted models, and the state of a server with no config."""

import os
from pathlib import Path

from serve_app.config.paths import absolute
from serve_app.config.variables import YES, variable
from serve_app.errors import ConfigError


def drover_home() -> Path:
    home = variable("DROVER_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/drover"
    try:
        return Path(home).expanduser().absolute()
    except RuntimeError:
        # Left as it is, it would put gigabytes in a folder called ~name.
        raise ConfigError(
            f"{home} is in a home folder that this machine lacks; set DROVER_HOME to a full path"
        ) from None


def offline() -> bool:
    """Whether the operator has asked that nothing touch the network."""
    return variable("DROVER_OFFLINE").lower() in YES


def state_home() -> Path:
    """What a server that has no config keeps: its models, its keys and its `state_dir`."""
    return absolute(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "drover"
