"""Environment variables, read the way people type them into a form or an env file."""

import os
import re
from collections.abc import Collection, Mapping

from serve_app.errors import ConfigError

YES = frozenset({"1", "true", "yes", "on", "enabled"})
NO = frozenset({"0", "false", "no", "off", "disabled"})
_QUOTED = re.compile(r'"([^"]*)"' r"|'([^']*)'")


class Variables:
    """Typed access to environment variables. An empty one counts as unset."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def __contains__(self, name: str) -> bool:
        return bool(self.text(name))

    def text(self, name: str, default: str = "") -> str:
        return _unquoted(self._environ.get(name, "")) or default

    def flag(self, name: str) -> bool:
        return self.choice(name, ("on", "off"), "off") == "on"

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        """Where `on` and `off` are choices, any way to say yes or no stands for them."""
        value = self.text(name, default).lower().replace("-", "_")
        if "on" in choices and value in YES | NO:
            return "on" if value in YES else "off"
        if value not in choices:
            names = ", ".join({"on": "true", "off": "false"}.get(c, c) for c in choices)
            raise ConfigError(f"{name} is {self.text(name)!r}, but must be one of: {names}")
        return value

    def number(self, name: str, default: int, low: int, high: int = 2**31 - 1) -> int:
        return whole_number(name, self.text(name, str(default)), low, high)


def variable(name: str) -> str:
    """One of this process's variables, or "" if it is unset."""
    return Variables(os.environ).text(name)


def listed(name: str) -> list[str]:
    """The comma-separated values of one of this process's variables."""
    return list(filter(None, map(_unquoted, variable(name).split(","))))


def _unquoted(value: str) -> str:
    # Forms and `docker run --env-file` keep the quotes that a shell would remove.
    value = value.strip()
    return value[1:-1].strip() if _QUOTED.fullmatch(value) else value


def whole_number(name: str, text: str, low: int, high: int) -> int:
    match = re.fullmatch(r"([+-]?[0-9]{1,12})\s*(k?)", text.strip().lower())
    if match and low <= (value := int(match[1]) * (1024 if match[2] else 1)) <= high:
        return value
    bounds = f"from {low} to {high}" if high < 2**31 - 1 else f"of at least {low}"
    raise ConfigError(f"{name} is {text!r}, but must be a whole number {bounds}")
