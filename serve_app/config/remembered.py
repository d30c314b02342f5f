"""The config of a server that was started without one, kept for its next start."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

import yaml
from filelock import FileLock

from serve_app.config.document import Document, read_document
from serve_app.config.file import (
    App,
    ServeFile,
    ingress_app,
    of_kind,
    parse,
    parse_apps,
    without_lost_default,
)
from serve_app.config.home import state_home
from serve_app.config.saving import save
from serve_app.errors import ConfigError

VERSION = 1
_OWN = "x-drover"
_HEADING = "# Drover writes this file. `drover add`, `rm` and `apply` change it.\n"
# It is warm from the start and stays so, but can give way to a model that is added later.
_KEPT_WARM = {"initial_replicas": 1, "downscale_to_zero_delay_s": 10**9}


def remembered_path() -> Path:
    return state_home() / "config.yaml"


def default_keys_path() -> Path:
    return state_home() / "keys.yaml"


def recall(given: App | None = None) -> ServeFile:
    """The model of `--model` is `given`. It takes the place of the last one that came that way."""
    document = _read(remembered_path())
    apps: list[App] = document.data["applications"]
    if not of_kind("ingress", apps):
        apps.insert(0, ingress_app({}))
    apps = with_own_state(apps, state_home())
    for app in of_kind("model", apps):
        if _KEPT_WARM.items() <= (scaling := app["args"].get("autoscaling", {})).items():
            app["args"]["autoscaling"] = {k: v for k, v in scaling.items() if k not in _KEPT_WARM}
    if given:
        apps = _with_given(
            [a for a in apps if a["name"] != document.data[_OWN].get("given")], given
        )
        of_kind("ingress", apps)[0]["args"]["default_model"] = apps[-1]["name"]
    address = {"host": "127.0.0.1", "port": 8000}
    data = {"http_options": address, "applications": without_lost_default(apps)}
    return parse(replace(document, data=data, root=None))


def with_own_state(apps: list[App], folder: Path) -> list[App]:
    """An ingress that names no state or keys of its own gets those in the server's folder."""
    usual = {"state_dir": str(folder)}
    if (keys := folder / default_keys_path().name).exists():
        usual["api_keys_file"] = str(keys)
    ingresses = of_kind("ingress", apps)
    return [a | {"args": usual | (a.get("args") or {})} if a in ingresses else a for a in apps]


def _with_given(apps: list[App], given: App) -> list[App]:
    """Puts it last. A model that was added under its name is used, or else left as it is."""
    name, args = given["name"], given["args"]
    models = {app["name"]: app for app in of_kind("model", apps)}
    if name in models and models[name]["args"]["source"] == args["source"]:
        apps, given = [app for app in apps if app["name"] != name], models[name]
        args = given["args"] | {"gpus": args.get("gpus", 0)}
    else:
        taken = {n for k, app in models.items() for n in (k, *(app["args"].get("aliases") or ()))}
        name = next(n for n in chain([name], (f"{name}-{i}" for i in count(2))) if n not in taken)
        args = args | {"aliases": [alias for alias in args["aliases"] if alias not in taken]}
    scaling = {"min_replicas": 0} | args.get("autoscaling", {})
    warm = {} if scaling["min_replicas"] else _KEPT_WARM
    return [*apps, given | {"name": name, "args": args | {"autoscaling": scaling | warm}}]


def remember_given(apps: list[App]) -> None:
    """For what `recall` returned, once it serves."""
    saved, name = _read(remembered_path()).data, apps[-1]["name"]
    was_added = name in [app["name"] for app in saved["applications"]]
    remember(remembered_path(), apps, None if was_added else name)


def as_saved() -> ServeFile:
    """For a reload, which must not restart the model of `--model` as `recall` would."""
    document = _read(remembered_path())
    apps = document.data["applications"]
    return parse(replace(document, data={"applications": apps})) if apps else recall()


@contextmanager
def editing() -> Iterator[list[App]]:
    """Changes the applications while no server runs."""
    path = remembered_path()
    with _writing(path), FileLock(path.with_name(f".{path.name}.lock")):
        apps = recall().apps
        yield apps
        parse_apps(str(path), without_lost_default(apps))
        remember(path, apps)


def remember(path: Path, apps: list[App], given: str | None = None) -> None:
    given = given or _read(path).data[_OWN].get("given")
    own = {"version": VERSION} | ({"given": given} if given in [a["name"] for a in apps] else {})
    data = {_OWN: own, "applications": without_lost_default(apps)}
    text = yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
    with _writing(path):
        save(path, _HEADING + text)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; set XDG_STATE_HOME") from None


def _read(path: Path) -> Document:
    if not os.path.exists(path):  # noqa: PTH110 - never raises
        return Document(str(path), {_OWN: {}, "applications": []}, {})
    document = read_document(path)
    data = document.data if isinstance(document.data, dict) else {}
    own, apps = data.get(_OWN), data.get("applications")
    if isinstance(own, dict) and str(own.get("version")) != str(VERSION):
        raise ConfigError(f"a later release of Drover wrote {path}; use that, or remove the file")
    if not (isinstance(own, dict) and isinstance(apps, list)):
        raise ConfigError(f"{path} is damaged; remove it, and add the models again")
    if apps:
        parse(document)
    return document
