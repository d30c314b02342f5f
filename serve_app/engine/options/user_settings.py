"""What the user has set for an engine: in config.ini, in variables and in `engine_args`."""

import csv
import os
import re
from collections.abc import Iterator

from serve_app.engine.build import config_ini
from serve_app.engine.build.binary import Binary
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.user_args import Option, refused_variable, split_options

_OFF = {"0", "false", "off", "disabled"}


class UserSettings:
    """A flag may be asked for by any of its spellings. One that the build lacks is never set."""

    def __init__(self, plan: Plan) -> None:
        self._binary = plan.binary
        self._options = [*_ambient(plan.binary), *split_options(plan.config.engine_args)]

    def given(self, flag: str) -> list[Option]:
        """Each use of the flag, in the order in which the engine reads them."""
        return [o for o in self._options if o[0] in self._binary.flags.get(flag, ())]

    def value(self, flag: str) -> str | None:
        values = [option[1] for option in self.given(flag) if option[1:]]
        return values[-1] if values else None

    def number(self, flag: str) -> int | None:
        """The user's value, or else the default that --help gives."""
        default = re.search(r"\(default:\s+(\d+)", _help_entry(self._binary, flag))
        value = self.value(flag) or (default[1] if default else "")
        return int(value) if value.isdecimal() else None

    def items(self, flag: str) -> list[str]:
        """For a flag that takes a list, and adds to it each time that it is used."""
        lists = (option[1] for option in self.given(flag) if option[1:])
        return [item for text in lists for row in csv.reader(text.splitlines()) for item in row]

    def switch(self, flag: str, *, default: bool = False) -> bool:
        """`flag` is the positive form."""
        if not (given := self.given(flag)):
            return default
        name, *value = given[-1]
        return bool(re.match(r"--?no-|-nkvo", name)) == bool(_OFF.intersection(value))


def _ambient(binary: Binary) -> Iterator[Option]:
    variables = [
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("LLAMA_ARG_") and not refused_variable(name)
    ]
    files = [(key, value) for _, key, value in config_ini.settings(binary, os.environ)]
    for key, value in (*files, *variables):
        if flag := _flag_of(binary, key):
            yield flag, value


def _flag_of(binary: Binary, key: str) -> str | None:
    if named := [flag for flag in (f"-{key}", f"--{key}") if flag in binary.flags]:
        return named[0]
    entries = (entry for entry in _help_entries(binary) if f"(env: {key})" in entry)
    return next((entry.split()[0].rstrip(",") for entry in entries), None)


def _help_entry(binary: Binary, flag: str) -> str:
    forms = binary.flags.get(flag, ())
    return next((e for e in _help_entries(binary) if e.split()[0].rstrip(",") in forms), "")


def _help_entries(binary: Binary) -> list[str]:
    return re.findall(r"(?m)^-.*(?:\n[ \t].*)*", binary.help)
