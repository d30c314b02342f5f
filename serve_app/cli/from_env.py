"""Prepares the launcher's config and its environment, which a cluster that it starts inherits."""

import os
from dataclasses import replace

from serve_app.api.access.keys import Keyring, check_access
from serve_app.cli.output import warn
from serve_app.compat.environment.machine import this_machine
from serve_app.compat.environment.setup import OPEN, Setup, from_environment
from serve_app.config.file import ServeFile, parse
from serve_app.errors import ConfigError

_STORE_PREFIXES = (
    *("HF_", "HUGGINGFACE_", "OLLAMA_MODELS"),
    *("DROVER_HOME", "DROVER_OFFLINE", "DROVER_LLAMA_SERVER"),
)


def load_setup() -> Setup:
    """Make a config of the environment, and export its secrets under the names Drover reads."""
    setup = from_environment(os.environ, this_machine())
    for note in setup.notes:
        warn(note)
    for name in ("DROVER_API_KEYS", "HF_TOKEN"):
        os.environ.pop(name, None)  # A hosting form's empty field must count as unset.
    os.environ.update(setup.secrets)
    return setup


def export_store_variables(file: ServeFile) -> None:
    """Export the cache variables that all models share, so the launcher fetches to their cache."""
    envs = [_env_vars(app) for app in file.apps if app["name"] in file.models]
    for name, value in envs[0].items() if envs else ():
        if name.startswith(_STORE_PREFIXES) and all(env.get(name) == value for env in envs):
            os.environ[name] = value


def with_address(file: ServeFile, host: str | None, port: int | None) -> ServeFile:
    changes = {key: value for key, value in (("host", host), ("port", port)) if value}
    options = file.data.get("http_options") or {}
    if not changes or not isinstance(options, dict):
        return file
    data = file.data | {"http_options": options | changes}
    return parse(replace(file.document, data=data))


def require_access(file: ServeFile) -> None:
    """Refuse an open port with no key, naming the variables to set. Call it after `load_setup`."""
    for ingress in file.ingresses.values():
        Keyring(ingress)  # A key that is unusable has a message of its own.
        try:
            check_access(ingress, file.host)
        except ConfigError:
            raise ConfigError(
                f"refusing to serve on {file.host} with no API key; set API_PASSWORD or "
                f"DROVER_API_KEYS, or set {OPEN}=true to let in anyone who can reach the port"
            ) from None


def _env_vars(app: dict[str, object]) -> dict[str, str]:
    # The file has not been checked against Serve's schema yet, so these may be of any type.
    runtime_env = app.get("runtime_env")
    env = runtime_env.get("env_vars") if isinstance(runtime_env, dict) else None
    return {str(name): str(value) for name, value in env.items()} if isinstance(env, dict) else {}
