"""Finds a config's errors and warnings without starting it."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from ray.serve import schema

from serve_app.app import check_model
from serve_app.cluster.scaling.autoscaling import ingress_scaling
from serve_app.config.file import INGRESS_PATH, MODEL_PATH, ServeFile
from serve_app.config.paths import redacted
from serve_app.config.settings import KeyPath, dotted, problems, unknown_key
from serve_app.config.variables import variable
from serve_app.errors import ConfigError

_BUILDERS = (INGRESS_PATH, MODEL_PATH)
# A name or an IPv4 address, or an IPv6 one, which has two colons or more.
_HOST = re.compile(r"[\w.-]*|\[?([0-9a-f]*:){2,}[0-9a-f.]*(%[\w.-]+)?\]?", re.IGNORECASE)
_DISCARDED = {
    "autoscaling_config": (
        "replaces Drover's autoscaling whole: `autoscaling`, the quick defaults and giving way "
        "to other models. Put the fields under args.autoscaling instead"
    ),
    "ray_actor_options": (
        "replaces the resources whole: Ray no longer reserves `cpus` or `gpus`, or follows "
        "`node_labels` or `accelerator_type`, unless you repeat them there"
    ),
    "request_router_config": "replaces the router that keeps calls with their prompt caches",
    "graceful_shutdown_timeout_s": "replaces `drain_timeout_s`",
    "max_ongoing_requests": "replaces the limit that follows from `slots`",
}


def review(file: ServeFile) -> list[str]:
    """Raises a ConfigError that lists the faults. Otherwise returns the warnings."""
    faults = [*_serve_faults(file), *_app_faults(file)]
    if faults:
        raise ConfigError("\n".join(faults))
    return list(_warnings(file))


def _serve_faults(file: ServeFile) -> Iterator[str]:
    # Serve ignores most unknown keys, so a typo would silently do nothing.
    found = list(_unknown(file.data, schema.ServeDeploySchema, ()))
    found += _unknown(file.data.get("http_options"), schema.HTTPOptionsSchema, ("http_options",))
    for position, app in enumerate(file.apps):
        found += _unknown(app, schema.ServeApplicationSchema, ("applications", position))
        for index, deployment in enumerate(_overrides(app)):
            path = ("applications", position, "deployments", index)
            found += _unknown(deployment, schema.DeploymentSchema, path)
    try:
        options = schema.ServeDeploySchema.model_validate(file.data).http_options
        if not _HOST.fullmatch(options.host):
            advice = "write only an address or a name, such as 127.0.0.1; `port` is its own key"
            found.append((("http_options", "host"), advice))
        if not 0 < options.port < 2**16:
            found.append((("http_options", "port"), "a port is a number from 1 to 65535"))
    except ValidationError as error:
        found += problems(schema.ServeDeploySchema, error)
    except (TypeError, ValueError, AttributeError) as error:
        found.append(((), f"Serve refuses this config: {error}"))
    for key, text in dict(reversed(found)).items():
        yield f"{file.document.at(key)}: {dotted(key) + ': ' if key else ''}{text}"


def _unknown(
    values: object, model: type[BaseModel], path: KeyPath
) -> Iterator[tuple[KeyPath, str]]:
    for key in values if isinstance(values, dict) else ():
        # Top-level `x-` keys are the usual place for YAML anchors.
        if key not in model.model_fields and (path or not str(key).startswith("x-")):
            yield (*path, str(key)), unknown_key(str(key), model.model_fields)


def _overrides(app: dict[str, Any]) -> list[dict[str, Any]]:
    given = app.get("deployments")
    return [d for d in given if isinstance(d, dict)] if isinstance(given, list) else []


def _app_faults(file: ServeFile) -> Iterator[str]:
    for app in file.apps:
        name = app["name"]
        try:
            if name in file.models:
                check_model(file.models[name])
            elif name in file.ingresses:
                ingress_scaling(file.ingresses[name].autoscaling)
            else:
                continue
        except ConfigError as error:
            key = error.message.partition(":")[0].split(".")
            yield f"{file.at(name, 'args', *key)}: {error}"
        own = "Replica" if name in file.models else "Ingress"
        for index, override in enumerate(_overrides(app)):
            where = file.at(name, "deployments", index)
            if override.get("name") != own:
                yield f"{where}: deployments: the deployment to override is called {own}"
            elif "user_config" in override:
                yield f"{where}: deployments: Drover's settings go under `args`, not `user_config`"
            elif _fixed_count_clashes(file, name, override):
                yield (
                    f"{where}: deployments: Serve ignores `num_replicas` here unless you add "
                    "`autoscaling_config: null`; or set min_replicas and max_replicas under "
                    "args.autoscaling"
                )


def _fixed_count_clashes(file: ServeFile, name: str, override: dict[str, Any]) -> bool:
    scales = name in file.models or bool(file.ingresses[name].autoscaling)
    fixed = isinstance(override.get("num_replicas"), int)
    return scales and fixed and "autoscaling_config" not in override


def _warnings(file: ServeFile) -> Iterator[str]:
    if not file.ingresses:
        yield f"{file.document.name}: it has no ingress, so it needs a cluster that already has one"
    if file.tls:
        where = file.document.at(("http_options", "ssl_certfile"))
        yield f"{where}: a cluster started with RAY_SERVE_ENABLE_HA_PROXY=1 ignores TLS settings"
    for name, ingress in file.ingresses.items():
        has_server = bool(variable("DROVER_DATABASE_URL"))
        if ingress.state_dir and ingress.autoscaling and not has_server:
            where = file.at(name, "args", "state_dir")
            yield f"{where}: ingress replicas on several nodes need DROVER_DATABASE_URL too"
        if ingress.store_responses and not (ingress.state_dir or has_server):
            where = file.at(name, "args", "store_responses")
            yield f"{where}: nothing is stored without `state_dir` or DROVER_DATABASE_URL"
    for name, model in file.models.items():
        if redacted(model.source) != model.source.strip():
            where = file.at(name, "args", "source")
            yield f"{where}: Serve logs `args`, and with them any credentials in this URL"
    for app in file.apps:
        if app["name"] in file.models or app["name"] in file.ingresses:
            for index, override in enumerate(_overrides(app)):
                if app["name"] in file.ingresses and override.get("num_replicas") not in (None, 1):
                    where = file.at(app["name"], "deployments", index, "num_replicas")
                    yield f"{where}: all of these need the head node; args.autoscaling spreads them"
                for key in override.keys() & _DISCARDED.keys():
                    where = file.at(app["name"], "deployments", index, key)
                    yield f"{where}: this `{key}` {_DISCARDED[key]}"
        elif close := difflib.get_close_matches(app["import_path"], _BUILDERS, 1, 0.85):
            # Only a warning: it may be a module of the user's own.
            where = file.at(app["name"], "import_path")
            yield f"{where}: this is not a Drover application; did you mean '{close[0]}'?"
