"""A Serve config, and the Drover applications in it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from serve_app.config.document import Document, read_document
from serve_app.config.ingress import IngressConfig
from serve_app.config.model import ModelConfig
from serve_app.config.settings import KeyPath, Settings, dotted, problems, unknown_key
from serve_app.config.units import name_fault
from serve_app.errors import ConfigError

INGRESS_PATH = "serve_app:build_ingress"
MODEL_PATH = "serve_app:build_model"
App = dict[str, Any]
Integers = Iterable[tuple[KeyPath, str]]
S = TypeVar("S", bound=Settings)


def kind_of(import_path: object) -> Literal["ingress", "model"] | None:
    plain = str(import_path).replace(":", ".").replace("serve_app.app.", "serve_app.")
    if plain == "serve_app.build_ingress":
        return "ingress"
    return "model" if plain == "serve_app.build_model" else None


@dataclass(frozen=True)
class ServeFile:
    document: Document
    ingresses: dict[str, IngressConfig] = field(default_factory=dict)
    models: dict[str, ModelConfig] = field(default_factory=dict)

    @property
    def data(self) -> dict[str, Any]:
        return dict(self.document.data)

    @property
    def apps(self) -> list[dict[str, Any]]:
        return list(self.document.data["applications"])

    @property
    def host(self) -> str:
        # Serve's default for a config file.
        return str((self.data.get("http_options") or {}).get("host", "0.0.0.0"))

    @property
    def port(self) -> int:
        return int((self.data.get("http_options") or {}).get("port", 8000))

    @property
    def tls(self) -> bool:
        return bool((self.data.get("http_options") or {}).get("ssl_certfile"))

    def with_apps(self, apps: list[App]) -> "ServeFile":
        return parse(replace(self.document, data=self.data | {"applications": apps}))

    def at(self, app: str, *path: str | int) -> str:
        """Where a key of an application is, to begin a message with."""
        position = next(i for i, entry in enumerate(self.apps) if entry["name"] == app)
        return f"{self.document.at(('applications', position, *path))}: {app}"


def load(path: Path) -> ServeFile:
    return parse(read_document(path))


def from_apps(
    name: str,
    host: str,
    port: int,
    apps: Mapping[str, Mapping[str, Any]],
    ingress: Mapping[str, Any],
) -> ServeFile:
    """The config of one ingress and these models, for launches that have no file."""
    entries = [ingress_app(ingress), *(model_app(app, args) for app, args in apps.items())]
    data = {"http_options": {"host": host, "port": port}, "applications": entries}
    return parse(Document(name, data, {}))


def parse_apps(name: str, apps: list[App]) -> ServeFile:
    """For applications that come from no file. `name` begins each error's message."""
    return parse(Document(name, {"applications": apps}, {}))


def ingress_app(args: Mapping[str, Any]) -> App:
    return {"name": "ingress", "route_prefix": "/", "import_path": INGRESS_PATH, "args": dict(args)}


def model_app(name: str, args: Mapping[str, Any]) -> App:
    return {"name": name, "route_prefix": None, "import_path": MODEL_PATH, "args": dict(args)}


def of_kind(kind: str, apps: Iterable[App]) -> list[App]:
    return [app for app in apps if kind_of(app.get("import_path")) == kind]


def without_lost_default(apps: list[App]) -> list[App]:
    """A model can be removed while the ingress, which is left running, still names it."""
    models = [(a["name"], (a.get("args") or {}).get("aliases")) for a in of_kind("model", apps)]
    known = {str(n) for name, more in models for n in (name, *_listed(more))}
    mended = deepcopy(apps)
    for ingress in of_kind("ingress", mended):
        if str((args := ingress.get("args") or {}).get("default_model")) not in known:
            args.pop("default_model", None)
    return mended


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def parse(document: Document) -> ServeFile:
    """Raises one ConfigError that lists every fault found."""
    apps = document.data.get("applications") if isinstance(document.data, dict) else None
    if not isinstance(apps, list) or not apps:
        raise ConfigError(
            f"{document.at(('applications',))}: a Serve config needs a list under "
            "`applications`; configs/default.yaml is an example"
        )
    file, faults = ServeFile(document), list[str]()
    for position, app in enumerate(apps):
        integers = document.integers(("applications", position, "args"))
        for path, text in _read_app(file, app, integers):
            name = app.get("name") if isinstance(app, dict) else None
            where = document.at(("applications", position, *path))
            key = dotted(path[1:] if path[:1] == ("args",) else path) if path else "application"
            faults.append(f"{where}: {name or f'application {position + 1}'}: {key}: {text}")
    faults = faults or list(_clashes(file))
    if faults:
        raise ConfigError("\n".join(faults))
    return file


def _read_app(file: ServeFile, app: object, integers: Integers) -> Iterator[tuple[KeyPath, str]]:
    if not isinstance(app, dict):
        yield (), "expected keys such as `name` and `import_path`"
        return
    name, import_path = app.get("name"), app.get("import_path")
    kind = kind_of(import_path)
    if not isinstance(name, str) or not name:
        yield ("name",), "every application needs a name, in quotes if it looks like a number"
    elif name in file.models or name in file.ingresses:
        yield ("name",), "another application has this name"
    elif kind and not set(name).isdisjoint("/#"):
        yield ("name",), "Serve allows no / or # here; put such a name under `aliases`"
    elif kind and (fault := name_fault(name)):
        yield ("name",), fault
    elif kind == "ingress":
        yield from _read_args(file.ingresses, name, IngressConfig, app, integers)
    elif kind == "model":
        if app.get("route_prefix", "/") is not None:
            yield ("route_prefix",), "set this to null; a model is reached through the ingress"
        yield from _read_args(file.models, name, ModelConfig, app, integers)
    elif _is_meant_for_drover(str(import_path)):
        advice = unknown_key(str(import_path), (INGRESS_PATH, MODEL_PATH))
        yield ("import_path",), advice.replace("unknown key", "no such builder")


def _is_meant_for_drover(import_path: str) -> bool:
    package, *rest = re.findall(r"[\w-]+", import_path.lower()) or [""]
    misspelt = re.sub(r"[-_]", "", package) in ("serveapp", "drover")
    return package == "serve_app" or (misspelt and "build" in "".join(rest))


def _read_args(
    into: dict[str, S], name: str, model: type[S], app: Mapping[str, Any], integers: Integers
) -> Iterator[tuple[KeyPath, str]]:
    for key in app.keys() & model.model_fields.keys():
        yield (key,), "indent this key under `args`"
    try:
        into[name] = model.model_validate(app.get("args") or {})
    except ValidationError as error:
        for path, text in problems(model, error):
            yield ("args", *path), text
    # Serve parses the file for itself, so a misread number can be refused but not corrected.
    for path, typed in integers:
        if re.match(r"[-+]?0.|.*:", typed):
            advice = "put text in quotes, and write a number with no leading zero or colon"
            yield ("args", *path), f"YAML reads this as a number in another base; {advice}"
        elif re.search(r"[_+]", typed) and name in into and not _is_number(into[name], path):
            yield ("args", *path), "YAML reads this as a number, and changes it; put it in quotes"


def _is_number(settings: Settings, path: KeyPath) -> bool:
    value: object = settings.model_dump()
    for part in path:
        value = value.get(part) if isinstance(value, dict) else None
    return isinstance(value, int | float)


def _clashes(file: ServeFile) -> Iterator[str]:
    owners = {name: name for name in file.models}
    for name, model in file.models.items():
        for alias in model.aliases:
            if owners.setdefault(alias, name) != name:
                where = file.at(name, "args", "aliases")
                yield f"{where}: aliases: '{alias}' already names the model {owners[alias]}"
    for name, ingress in file.ingresses.items():
        if file.models and ingress.default_model and ingress.default_model not in owners:
            yield (
                f"{file.at(name, 'args', 'default_model')}: default_model: no model is called "
                f"'{ingress.default_model}'; this file has {', '.join(owners)}"
            )
