"""Text files, however an editor saved them."""

import json
from pathlib import Path

from serve_app.errors import ConfigError


def read_text(path: Path) -> str:
    """The file's text with plain line ends, or a ConfigError that says why it can't be read."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
