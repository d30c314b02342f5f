"""Changes a running server by editing its declared config, and deploying all of that again.

Serve leaves alone each application whose entry is the same.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.serve.schema import HTTPOptionsSchema, ServeApplicationSchema

from serve_app.cluster.launcher import deploy
from serve_app.cluster.launcher.launch import wait_for_ingresses, wait_until_serving
from serve_app.cluster.planning.new_model import Server
from serve_app.cluster.ray_compat import controller, kv
from serve_app.cluster.state import discovery, records
from serve_app.cluster.state.serve_details import Details
from serve_app.cluster.state.views import ClusterState
from serve_app.config.file import (
    App,
    ServeFile,
    model_app,
    of_kind,
    parse_apps,
    without_lost_default,
)
from serve_app.config.remembered import remember, with_own_state
from serve_app.engine.install.folder import Report
from serve_app.errors import ConfigError, DroverError


@dataclass(frozen=True)
class Changes:
    names: list[str]
    """The applications that the file now accounts for."""
    changed: list[str]
    removed: list[str]

    def __str__(self) -> str:
        parts = (("Deployed", self.changed), ("Removed", self.removed))
        said = [f"{verb} {', '.join(names)}." for verb, names in parts if names]
        return " ".join(said) or "Nothing has changed."


def server() -> Server:
    cluster = discovery.read_state(30)
    models = {name: view.config for name, view in cluster.models.items()}
    if len(cluster.nodes) != 1:
        return Server(models)
    return Server(
        models, cluster.nodes[0].total.get("CPU", 0), cluster.nodes[0].total.get("GPU", 0)
    )


def remembers() -> bool:
    return kv.get(records.REMEMBERED) is not None


def completed(file: ServeFile) -> ServeFile:
    """A server with no config keeps its keys and its state, whatever is applied to it."""
    if not (path := kv.get(records.REMEMBERED)):
        return file
    return file.with_apps(with_own_state(file.apps, Path(path).parent))


def live_config() -> dict[str, Any]:
    """What `serve deploy` would take to make this server."""
    details = discovery.serve_details(30)
    usual, live = HTTPOptionsSchema().model_dump(), details["http_options"]
    options = {
        k: live[k] for k in usual if k in ("host", "port") or live.get(k, usual[k]) != usual[k]
    }
    config = {name: details.get(name) for name in ("proxy_location", "target_capacity")}
    return {name: getattr(value, "value", value) for name, value in config.items() if value} | {
        "http_options": options,
        "applications": without_lost_default(deploy.declared(details)),
    }


def add_model(name: str, args: dict[str, Any], report: Report) -> None:
    live = live_config()["applications"]
    apply_file(parse_apps("add", [model_app(name, args) | _shared(live)]), (), report)


def remove_model(name: str) -> None:
    """Its running requests go on to their end."""

    def without(details: Details, cluster: ClusterState) -> deploy.Config:
        live = deploy.declared(details)
        if name not in [app["name"] for app in of_kind("model", live)]:
            raise ConfigError(f"{name} is in no config; `serve.run` started it, or it has gone")
        return {"applications": [app for app in live if app["name"] != name]}

    _remember()  # If it can't be saved, nothing changes.
    deploy.edit(without)
    _remember()
    wait_for_ingresses(lambda known: name not in known)


def replaced_by(file: ServeFile) -> set[str]:
    """All of Drover's applications, and any others that the file names."""
    live = deploy.declared(discovery.serve_details(30))
    return {app["name"] for app in (*of_kind("model", live), *of_kind("ingress", live), *file.apps)}


def apply_file(file: ServeFile, replaces: Collection[str], report: Report) -> Changes:
    """Returns once the file serves. If it can't, the applications go back to what they were.

    It takes the place of the applications in `replaces`, but never leaves no ingress.
    """
    merges: list[_Merge] = []

    def merged(details: Details, cluster: ClusterState) -> deploy.Config:
        merges.append(merge := _merge(file, replaces, details, cluster))
        return merge.file.data | {"applications": merge.after}

    deploy.edit(merged)
    merge = merges[-1]
    changes = merge.changes
    try:
        wait_until_serving(merge.file, changes.changed, report)
        wait_for_ingresses(lambda known: known.isdisjoint(changes.removed))
        _remember()
    except DroverError as error:
        deploy.edit(merge.undone)
        # Another edit may have saved this one's applications with its own.
        with suppress(DroverError):  # If saving is what failed, `error` says so.
            _remember()
        raise type(error)(f"{error}\nThe server keeps the config that it had.") from None
    return changes


@dataclass(frozen=True)
class _Merge:
    file: ServeFile
    before: list[App]
    after: list[App]
    changes: Changes
    capacity: float | None
    """The `target_capacity` before it."""

    def undone(self, details: Details, cluster: ClusterState) -> deploy.Config:
        """The live config with this merge taken back, except where another has followed it."""
        live = deploy.declared(details)
        now, ours = ({a["name"]: _normal(a) for a in apps} for apps in (live, self.after))
        touched = (*self.changes.changed, *self.changes.removed)
        names = {name for name in touched if now.get(name) == ours.get(name)}
        apps = [app for app in live if app["name"] not in names]
        apps += [app for app in self.before if app["name"] in names]
        ours_too = details.get("target_capacity") == self.file.data.get("target_capacity", math.nan)
        return {"applications": apps} | ({"target_capacity": self.capacity} if ours_too else {})


def _merge(
    file: ServeFile, replaces: Collection[str], details: Details, cluster: ClusterState
) -> _Merge:
    before = deploy.declared(details)
    file = _with_ingress_names(file, before)
    ingresses = {app["name"] for app in of_kind("ingress", before)}
    old = set(replaces) if file.ingresses else set(replaces) - ingresses
    ours = [a for a in file.apps if not (a["name"] in file.ingresses and ingresses - old)]
    staying = {
        name: app
        for name, app in details["applications"].items()
        if name not in old and app["status"] != "DELETING"
    }
    deploy.refuse_clashes(file, ours, staying, cluster)
    names, known = [app["name"] for app in ours], [_normal(app) for app in before]
    changed = [app["name"] for app in ours if _normal(app) not in known]
    removed = [a["name"] for a in before if a["name"] in old and a["name"] not in names]
    after = [app for app in before if app["name"] not in old] + ours
    changes = Changes(names, changed, removed)
    return _Merge(file, before, after, changes, details.get("target_capacity"))


def _remember() -> None:
    """Saves the live config, and again if it has changed meanwhile, so the last save is right."""
    path, saved = kv.get(records.REMEMBERED), None
    while path and saved != (saved := controller.config_time()):
        remember(Path(path), deploy.declared(discovery.serve_details(30)))


def _with_ingress_names(file: ServeFile, live: list[App]) -> ServeFile:
    """Under a new name, the ingress would stop before its replacement could serve."""
    running = of_kind("ingress", live)
    if len(running) != 1 or len(file.ingresses) != 1:
        return file
    name = {"name": running[0]["name"]}
    apps = [app | name if app["name"] in file.ingresses else app for app in file.apps]
    return file.with_apps(apps)


def _normal(app: App) -> App:
    # Serve copies a config's own logging settings into each application.
    schema = ServeApplicationSchema.model_validate(app)
    return dict(schema.model_dump(mode="json", exclude={"logging_config"}))


def _shared(live: list[App]) -> App:
    """A new model needs what the others need to import Drover and find their files."""
    envs = [
        app.get("runtime_env") or {} for app in of_kind("model", live) or of_kind("ingress", live)
    ]
    variables = [env.get("env_vars") or {} for env in envs]
    common = _common(envs) | ({"env_vars": found} if (found := _common(variables)) else {})
    return {"runtime_env": common} if common else {}


def _common(mappings: list[dict[str, Any]]) -> dict[str, Any]:
    first = mappings[0] if mappings else {}
    return {k: v for k, v in first.items() if all(each.get(k) == v for each in mappings)}
