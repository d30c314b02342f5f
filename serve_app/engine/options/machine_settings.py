"""What a machine's llama.cpp `config.ini` would change in a replica."""

from collections.abc import Mapping
from pathlib import Path

from serve_app.engine.build import config_ini
from serve_app.engine.options.arguments import arguments
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.user_args import refusal, refused_variable, split_options
from serve_app.errors import ConfigError

# The engine listens on a socket file, so it has no use for these.
_HARMLESS = {"--port", "--reuse-port"}
# Only a server that is given no model reads these.
_HARMLESS |= {"--models-dir", "--models-preset", "--models-max", "--models-autoload"}


def machine_settings(plan: Plan, environ: Mapping[str, str]) -> tuple[str, ...]:
    """A note for each file that has an effect. Raises for a setting that `engine_args` refuses.

    The engine has no switch to ignore these files. Values are left out, since one may be a key.
    """
    if not (settings := config_ini.settings(plan.binary, environ)):
        return ()
    flags = plan.binary.flags
    given = [option[0] for option in split_options(arguments(plan, Path("/")))]
    overridden = _HARMLESS.union(*(flags.get(flag, {flag}) for flag in given))
    applied: dict[Path, list[str]] = {}
    for file, key, _ in settings:
        named = key.removeprefix("LLAMA_ARG_").lower().replace("_", "-")
        flag = f"-{key}" if f"-{key}" in flags else f"--{named}"
        if flag in overridden:
            continue
        if reason := refusal(flag) or (refused_variable(key) and "Drover decides that"):
            raise ConfigError(f"{file} sets {key} for every engine here. Remove it: {reason}")
        applied.setdefault(file, []).append(key)
    return tuple(f"{file} also sets {', '.join(keys)}" for file, keys in applied.items())
