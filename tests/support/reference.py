"""Writes docs/configuration.md: python -m tests.support.reference"""

import json
import re
from pathlib import Path
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import typer.main
from pydantic import BaseModel

from serve_app.api.access.keyfile import KeyFile
from serve_app.cli.main import app
from serve_app.config import units
from serve_app.config.ingress import IngressConfig
from serve_app.config.model import ModelConfig

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/configuration.md"
COMMAND = ".venv/bin/python -m tests.support.reference"

VARIABLES = {
    "DROVER_ALLOW_UNAUTHENTICATED": "`1` lets `drover serve` with no config listen beyond loopback "
    "without a key.",
    "DROVER_API_KEY": "The key that Drover's own clients send. By default the first of "
    "`DROVER_API_KEYS`.",
    "DROVER_API_KEYS": "The keys that the ingress accepts, comma-separated.",
    "DROVER_BUNDLE": "A folder that `drover bundle` wrote. Engines and models come from it alone, "
    "and nothing is downloaded.",
    "DROVER_DATABASE_URL": "A [PostgreSQL database](state.md#several-ingress-replicas) in place of "
    "SQLite, such as `postgresql://USER:PASSWORD@HOST/DATABASE`.",
    "DROVER_HOME": "Where managed engines, conversions and downloads are kept. By default "
    "`$XDG_CACHE_HOME/drover`, else `~/.cache/drover`.",
    "DROVER_LLAMA_RELEASES": "The URL of a mirror of llama.cpp's releases, or `off` to install "
    "none of them.",
    "DROVER_LLAMA_SERVER": "The engine: a binary, its folder, or a release archive's path or URL.",
    "DROVER_LLAMA_SERVER_SHA256": "The checksum of that binary or archive. A URL needs it.",
    "DROVER_OFFLINE": "`1` forbids every download. What is cached still works.",
    "DROVER_URL": "The endpoint that Drover's own clients call.",
}

INTRODUCTION = f"""\
# Configuration

<!-- Generated from the settings models and the commands by: {COMMAND} -->

A config is a plain Ray Serve YAML with one ingress application, and one application for each
model. `drover serve`, `serve run`, `serve deploy` and KubeRay's `serveConfigV2` take it unchanged.
`drover check CONFIG` reports each fault with its line. [deployment.md](deployment.md) lists the
examples in `configs/`.

| type | written as |
| --- | --- |
| tokens | `4096`, `"4096"` or `4k` (4 x 1024) |
| size | bytes, `512MiB`, `1Gi` or `20G` (powers of 1024), `20GB` (powers of 1000) |
| list | `[a, b]`, or one value alone |
| words | a list, or a string split as a shell would |
"""

_NAMES = {str: "text", int: "integer", float: "number", bool: "true or false"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_UNITS = {"Tokens": "tokens", "Size": "size", "Words": "words"}


def variables_in_source():
    texts = (path.read_text() for path in (ROOT / "serve_app").rglob("*.py"))
    return {name for text in texts for name in re.findall(r"\bDROVER_[A-Z0-9_]*[A-Z0-9]", text)}


def _table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _type(annotation, metadata=()):
    origin, args = get_origin(annotation), get_args(annotation)
    for unit, name in _UNITS.items():
        if get_args(getattr(units, unit))[1] in metadata:
            return name
    if origin is Annotated:
        return _type(args[0], args[1:])
    if origin in (Union, UnionType):
        return " or ".join(_type(arg) for arg in args if arg is not type(None))
    if origin is Literal:
        return ", ".join(f"`{_yaml(arg)}`" for arg in args)
    if origin in (tuple, list, frozenset):
        return "list"
    return "mapping" if origin is dict or _nested(annotation) else _NAMES.get(annotation, "text")


def _nested(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_nested, get_args(annotation))), None)


def _yaml(value):
    return value if isinstance(value, str) else json.dumps(value)


def _default(field, kind):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, "", (), [], {}) or isinstance(value, BaseModel):
        return ""
    for suffix, size in (("GiB", 2**30), ("MiB", 2**20)):
        if kind == "size" and value and value % size == 0:
            return f"`{value // size}{suffix}`"
    return f"`{_yaml(value)}`"


def _keys(model, prefix=""):
    for name, field in model.model_fields.items():
        kind = _type(field.annotation, field.metadata)
        bounds = [
            f"{words} {getattr(rule, bound)}"
            for rule in field.metadata
            for bound, words in _BOUNDS.items()
            if hasattr(rule, bound) and kind != "size"
        ]
        key = prefix + (field.alias or name)
        yield f"`{key}`", ", ".join([kind, *bounds]), _default(field, kind), field.description or ""
        if inner := _nested(field.annotation):
            yield from _keys(inner, key + ("[]." if kind == "list" else "."))


def _commands(command, name):
    if hasattr(command, "commands"):
        for word, inner in command.commands.items():
            if not inner.hidden:
                yield from _commands(inner, f"{name} {word}")
        return
    rows, usage = [], name
    for param in command.params:
        if param.param_type_name == "argument":
            label = (param.metavar or param.name).upper()
            usage += f" {label}" if param.required else f" [{label}]"
        else:
            label = ", ".join([*param.opts, *param.secondary_opts])
        unset = param.default is None or param.default is False
        plain = unset or getattr(param, "show_default", True) is False
        if getattr(param, "help", None) and not param.hidden:
            rows.append((f"`{label}`", "" if plain else f"`{_yaml(param.default)}`", param.help))
    table = _table(("argument", "default", "meaning"), rows) if rows else ""
    yield f"### `{usage}`\n\n{command.help}\n" + (table and f"\n{table}")


def page():
    headings = ("key", "type", "default", "meaning")
    sections = [
        INTRODUCTION,
        "## Model\n\nThe `args` of an application with `import_path: serve_app:build_model` and "
        "`route_prefix: null`.\nIts `name` is the `model` that clients ask for.\n",
        _table(headings, _keys(ModelConfig)),
        "## Ingress\n\nThe `args` of the application with `import_path: serve_app:build_ingress`."
        "\n",
        _table(headings, _keys(IngressConfig)),
        "## Key file\n\nThe YAML file that `api_keys_file` names.\n",
        _table(headings, _keys(KeyFile)),
        "## Environment variables\n\nReplicas read these from their node's environment. Secrets "
        "belong here or in a file, never in\n`args`, which Serve logs. `HF_TOKEN`, `HF_HOME`, "
        "`HF_HUB_CACHE`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` work\nas in other Hugging Face "
        "clients. Quotes or spaces around the value of a `DROVER_` variable are ignored.\n",
        _table(("variable", "meaning"), [(f"`{n}`", t) for n, t in sorted(VARIABLES.items())]),
        "## Commands\n\nThe exit status is 0 when done, 1 on failure, and 2 for bad usage or a bad "
        "config.\n",
        *_commands(typer.main.get_command(app), "drover"),
    ]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
    print(PAGE)
