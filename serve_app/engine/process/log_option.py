"""llama-server's --log-file. The engine would let that file grow for ever, so Drover writes it."""

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_FLAG = "--log-file"
_VARIABLES = ("LLAMA_ARG_LOG_FILE", "LLAMA_LOG_FILE")


def take_log_file(
    command: Sequence[str], env: Mapping[str, str]
) -> tuple[list[str], dict[str, str], Path | None]:
    """The command and environment without the option, and the file that it names."""
    kept = list(command)
    name = next(filter(None, map(env.get, _VARIABLES)), None)
    while _FLAG in kept[:-1]:
        at = kept.index(_FLAG)
        name = kept[at + 1]
        del kept[at : at + 2]
    if not name or _is_special(name):
        return list(command), dict(env), None
    return kept, {key: value for key, value in env.items() if key not in _VARIABLES}, Path(name)


def _is_special(name: str) -> bool:
    """A pipe, a device or a link such as /dev/stdout can't be cut back."""
    with suppress(OSError):
        return not stat.S_ISREG(os.lstat(name).st_mode)
    return False
