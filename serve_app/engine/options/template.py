"""The `chat_template` key: Jinja text, the path of a file, or a name built into llama.cpp."""

import difflib
import re

from serve_app.config.paths import absolute
from serve_app.config.text import read_text
from serve_app.engine.build.binary import Binary
from serve_app.errors import ConfigError

_BUILT_IN = re.compile(r"list of built-in templates:([\w\s,.-]+)")


def built_in_templates(binary: Binary) -> list[str]:
    match = _BUILT_IN.search(binary.help)
    return match[1].replace(",", " ").split() if match else []


def template_source(binary: Binary, value: str | None) -> str | None:
    """The Jinja text that the value stands for. None for a built-in name, or no value."""
    names = built_in_templates(binary)
    if value is None or value in names:
        return None
    if _is_jinja(value):
        return value
    path = absolute(value)
    try:
        text = read_text(path)
    except (ConfigError, ValueError) as error:
        close = difflib.get_close_matches(value, names, n=1)
        advice = f"did you mean '{close[0]}'?" if close else "the file must be on every node"
        raise ConfigError(
            f"chat_template: this is neither Jinja nor a built-in name, and {error}; {advice}"
        ) from None
    if not _is_jinja(text):
        raise ConfigError(f"chat_template: {path} holds no Jinja template")
    return text


def looks_like_path(value: str) -> bool:
    """Whether the value names a file. No built-in name has a slash or an extension."""
    return not _is_jinja(value) and bool(re.search(r"/|\.[A-Za-z]\w*$", value))


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
