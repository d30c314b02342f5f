"""A whole config from the environment, and the secrets that stay out of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from serve_app.compat.environment import model, space
from serve_app.compat.environment.command_line import NAME, CommandLine
from serve_app.compat.environment.machine import RUNPOD_CACHE, Machine
from serve_app.config.file import ServeFile, from_apps
from serve_app.config.text import read_text
from serve_app.config.variables import Variables
from serve_app.errors import ConfigError

OPEN = "DROVER_ALLOW_UNAUTHENTICATED"
_MODEL_VARS = (NAME, "LLAMA_CACHED_MODEL", "LLAMA_CACHED_GGUF_PATH", "MODEL_NAME", "MODEL_FILE")
_IGNORED = {
    "--host": "`drover serve --host` says where Drover listens",
    "--slot-save-path": "clients cannot save slots; see `kv_store`",
    "--sse-ping-interval": "the ingress sends its own keep-alive comments",
}


@dataclass(frozen=True)
class Setup:
    file: ServeFile
    secrets: dict[str, str] = field(repr=False)
    """Environment variables to export to Drover's processes."""
    origins: dict[str, list[str]]
    """For each secret, where it was read."""
    notes: list[str]


def is_configured(environ: Mapping[str, str]) -> bool:
    return any(name in Variables(environ) for name in _MODEL_VARS)


def from_environment(environ: Mapping[str, str], machine: Machine) -> Setup:
    if not is_configured(environ):
        raise ConfigError(
            f"no model is set in the environment; set {NAME} (with -hf or -m), "
            "LLAMA_CACHED_MODEL or MODEL_NAME"
        )
    variables = Variables(environ)
    is_space = "MODEL_NAME" in variables
    options = CommandLine(variables, space.options(variables, machine) if is_space else ())
    if options.switch("--port"):
        raise ConfigError(f"{NAME}: --port is not allowed; remove it, and set PORT instead")
    notes = [
        f"{NAME}: {flag} is ignored: {why}"
        for flag, why in _IGNORED.items()
        if options.switch(flag)
    ]
    given = _secrets(variables, options)
    concurrency = variables.number("MAX_CONCURRENCY", 8, 1)

    args = model.files(variables, options) | model.sizes(options, machine, concurrency)
    available_gpus = machine.gpus if NAME in variables or not is_space else 0
    args["gpus"] = model.gpus(options, available_gpus, notes)
    args |= {"autoscaling": {"min_replicas": 1, "max_replicas": 1}, "engine_args": options.rest()}
    name = model.name_for(args["source"])
    ingress: dict[str, Any] = {"default_model": name, "any_model_name": True}
    if variables.flag(OPEN) and "DROVER_API_KEYS" not in given:
        ingress["allow_unauthenticated"] = True
    host = "0.0.0.0" if machine.container else "127.0.0.1"
    port = variables.number("PORT", space.PORT if is_space else 8000, 1, 65535)
    file = from_apps("the environment", host, port, {name: args}, ingress)

    model_env = space.environment(variables, machine) if is_space else _cache(variables, machine)
    apps = [
        app | ({"runtime_env": {"env_vars": env}} if env else {})
        for app, env in zip(file.apps, (_search(variables, notes), model_env), strict=True)
    ]
    return Setup(
        file.with_apps(apps),
        {name: ",".join(values.values()) for name, values in given.items()},
        {name: list(values) for name, values in given.items()},
        notes,
    )


def _secrets(variables: Variables, options: CommandLine) -> dict[str, dict[str, str]]:
    """For each variable that Drover reads a secret from, its values by where they were found."""
    if "," in variables.text("API_PASSWORD"):
        raise ConfigError("API_PASSWORD holds a comma, which separates keys; choose one without")
    keys = {name: variables.text(name) for name in ("DROVER_API_KEYS", "API_PASSWORD")}
    keys[options.origin("--api-key")] = ",".join(options.values("--api-key"))
    if path := options.value("--api-key-file"):
        origin = options.origin("--api-key-file")
        try:
            rows = [row.strip() for row in read_text(Path(path)).splitlines()]
        except ConfigError as error:
            raise ConfigError(f"{origin}: {error}") from None
        rows = [row for row in rows if row and not row.startswith("#")]
        if not rows or any("," in row for row in rows):
            raise ConfigError(f"{origin}: {path} must hold one key a line, with no commas")
        keys[origin] = ",".join(rows)
    for origin, value in keys.items():
        if not all(key.isascii() and key.strip().isprintable() for key in value.split(",")):
            raise ConfigError(f"{origin} must be printable ASCII; look for curly quotes")
    token = options.value("--hf-token")
    found = {
        "DROVER_API_KEYS": keys,
        "HF_TOKEN": (
            {options.origin("--hf-token"): token}
            if token
            else {"HF_TOKEN": variables.text("HF_TOKEN")}
        ),
        "LANGSEARCH_API_KEY": {"LANGSEARCH_API_KEY": variables.text("LANGSEARCH_API_KEY")},
    }
    kept = {name: {k: v for k, v in values.items() if v} for name, values in found.items()}
    return {name: values for name, values in kept.items() if values}


def _cache(variables: Variables, machine: Machine) -> dict[str, str]:
    if "LLAMA_CACHED_MODEL" not in variables:
        return {}
    folder = RUNPOD_CACHE if machine.has_runpod_cache else variables.text("HF_HUB_CACHE")
    return {"HF_HUB_CACHE": folder or RUNPOD_CACHE, "HF_HUB_OFFLINE": "1"}


def _search(variables: Variables, notes: list[str]) -> dict[str, str]:
    from serve_app.compat.search.client import Search, enabled

    if not enabled(variables):
        if "LANGSEARCH_API_KEY" in variables and "ENABLE_TOOLS" not in variables:
            notes.append("web search is off: it needs ENABLE_TOOLS as well as LANGSEARCH_API_KEY")
        return {}
    Search(variables)  # It refuses a bad key or URL now, before the model is fetched.
    url = variables.text("LANGSEARCH_URL")
    return {"ENABLE_TOOLS": "true"} | ({"LANGSEARCH_URL": url} if url else {})
