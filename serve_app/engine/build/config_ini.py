"""The config.ini files from which newer llama.cpp programs take default flags."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from serve_app.config.temp_folder import temporary_folder
from serve_app.engine.build.binary import Binary, tool_env
from serve_app.engine.build.commands import run
from serve_app.engine.build.records import cached_probe
from serve_app.engine.hardware.resources import read_text
from serve_app.errors import EngineError

SYSTEM_FILE = Path("/etc/llama.cpp/config.ini")
_USER_FILE = "llama.cpp/config.ini"


def settings(binary: Binary, environ: Mapping[str, str]) -> list[tuple[Path, str, str]]:
    """The file, key and value of each setting that this build would take. The user's come last."""
    folder = environ.get("XDG_CONFIG_HOME") or f"{environ.get('HOME') or Path.home()}/.config"
    found = [
        (file, key, value)
        for file in (SYSTEM_FILE, Path(folder, _USER_FILE))
        for key, value in _shared_settings(read_text(file))
        if {f"-{key}", f"--{key}"} & binary.flags.keys() or f"(env: {key})" in binary.help
    ]
    if found and cached_probe(binary.path, "config.ini", lambda: _reads_files(binary)):
        return found
    return []


def describe(key: str, value: str) -> str:
    """A setting as it may be shown or logged."""
    return f"{key} = {'(hidden)' if re.search(r'(?i)(key|token)$', key) else value}"


def _shared_settings(text: str) -> Iterator[tuple[str, str]]:
    """Those outside any model's section. configparser would refuse keys above the first one."""
    section = "default"
    for line in text.splitlines():
        if heading := re.match(r"\s*\[\s*(.*?)\s*\]", line):
            section = heading[1]
        elif section in ("default", "*") and (pair := re.match(r"\s*([\w.-]+)\s*=([^;#]*)", line)):
            yield pair[1], pair[2].strip()


def _reads_files(binary: Binary) -> str:
    """--help does not mention the files, but a build that reads them fails on a damaged one."""
    with temporary_folder("drover-probe-", "a probe of the engine", EngineError) as folder:
        file = folder / _USER_FILE
        file.parent.mkdir()
        file.write_text("not a setting\n")
        env = tool_env(binary.env) | {"XDG_CONFIG_HOME": str(folder)}
        try:
            output = run([binary.path, "--version"], "llama-server --version", env=env)
        except EngineError as error:
            output = error.message
    return "yes" if _USER_FILE in output else ""
