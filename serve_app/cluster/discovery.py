"""Finds Drover's applications in Serve's own account of the cluster."""

import time
from collections.abc import Mapping
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client

from serve_app.cluster import board
from serve_app.cluster.fleet import (
    ACCELERATOR_LABEL,
    Fleet,
    ModelView,
    Need,
    Node,
    ReplicaView,
    unplaceable,
)
from serve_app.cluster.records import digest
from serve_app.cluster.scaling import POLICY
from serve_app.config.file import kind_of
from serve_app.config.model import ModelConfig
from serve_app.errors import ConfigError

Details = Mapping[str, Any]
MARK = "drover"
"""The `user_config` key under which a model's root deployment shows its `args`."""


def serve_details(timeout_s: float = 3) -> Details:
    """Empty when Serve is not running on this cluster."""
    client = _get_global_client(raise_if_no_controller_running=False)
    if client is None:
        return {}
    details: Details = ray.get(
        client._controller.get_serve_instance_details.remote(), timeout=timeout_s
    )
    return details


def look(timeout_s: float = 3) -> Fleet:
    # The board comes first: whoever wrote on it is then in Serve's list, or is gone.
    notices = board.read()
    return survey(serve_details(timeout_s), notices, nodes())


def nodes() -> tuple[Node, ...]:
    free = available_resources_per_node()
    return tuple(
        Node(n["NodeID"], n["Resources"], free.get(n["NodeID"], {}), n.get("Labels", {}))
        for n in ray.nodes()
        if n["Alive"]
    )


def survey(details: Details, notices: board.Notices, nodes: tuple[Node, ...]) -> Fleet:
    models, ingresses = {}, {}
    for name, app in details.get("applications", {}).items():
        if ingress := app["deployments"].get("Ingress"):
            if MARK in (ingress["deployment_config"].get("user_config") or {}):
                ingresses[name] = _replicas(ingress, notices, "")
        elif app["status"] != "DELETING" and (model := _model(name, app, notices, nodes)):
            models[name] = model
    http = details.get("http_options") or {}
    alive = {
        replica["replica_id"]
        for app in details.get("applications", {}).values()
        for deployment in app["deployments"].values()
        for replica in deployment["replicas"]
    }
    return Fleet(
        models,
        nodes,
        http.get("host") or _unstated_host(),
        http.get("port", 8000),
        ingresses,
        {owner: traffic for owner, traffic in notices.traffic.items() if owner in alive},
        tuple(k for k in notices.keys if details and _is_litter(k, notices, models, alive)),
        frozenset(
            replica.get("actor_id")
            for app in details.get("applications", {}).values()
            for replica in app["deployments"].get("Replica", {}).get("replicas", ())
        ),
    )


def _is_litter(
    key: str, notices: board.Notices, models: Mapping[str, ModelView], alive: set[str]
) -> bool:
    kind, name, *rest = key.split("/", 3)
    if kind in ("card", "traffic", "retire"):
        return name not in alive
    if kind == "cap":
        return name not in models or notices.caps[name].owner not in alive
    if kind == "pin" and name in models:
        return rest[0] != models[name].digest
    return kind in ("pin", "proven") and name not in models


def _model(
    name: str, app: Details, notices: board.Notices, nodes: tuple[Node, ...]
) -> ModelView | None:
    root, deployment = app["deployments"].get("Model"), app["deployments"].get("Replica")
    args = ((root or {}).get("deployment_config", {}).get("user_config") or {}).get(MARK)
    failure = cause(app["message"]) if app["status"] == "DEPLOY_FAILED" else ""
    created = int(app["last_deployed_time_s"])
    if args is None or deployment is None:
        declared = app.get("deployed_app_config") or {}
        if kind_of(declared.get("import_path", "")) != "model":
            return None
        # Serve is still building it, or could not. Its requests wait, or learn why.
        config = _parsed(declared.get("args") or {})
        return ModelView(name, config, "", Need({}), floor=1, failure=failure, created=created)

    wanted = digest(args)
    need = _need(deployment, _parsed(args))
    replicas = _replicas(deployment, notices, wanted)
    proven = notices.proven.get(name)
    if (
        proven
        and any(r.running for r in replicas)
        and all(r.outdated for r in replicas if r.running)
    ):
        args = proven.args  # The update is not serving yet, and may never.
    settings = deployment["deployment_config"]
    scaling = settings.get("autoscaling_config") or {}
    return ModelView(
        name,
        _parsed(args),
        wanted,
        need,
        replicas,
        facts=proven.facts if proven and proven.args == args else None,
        floor=scaling.get("min_replicas", deployment["target_num_replicas"]),
        yields=(scaling.get("policy") or {}).get("policy_function") == POLICY,
        failure=failure and (cause(deployment["message"]) or failure),
        unplaceable=unplaceable(need, nodes),
        cap=notices.caps.get(name),
        created=created,
    )


def _parsed(args: Mapping[str, Any]) -> ModelConfig:
    try:
        return ModelConfig.parse(args)
    except ConfigError:
        # Bad, or from a newer release. Only the ingress's own limits fall back to defaults.
        return ModelConfig(source="unknown")


def _replicas(deployment: Details, notices: board.Notices, wanted: str) -> tuple[ReplicaView, ...]:
    views = []
    for replica in deployment["replicas"]:
        card = notices.cards.get(replica["replica_id"])
        views.append(
            ReplicaView(
                replica["replica_id"],
                running=replica["state"] in ("RUNNING", "UPDATING", "PENDING_MIGRATION")
                or (replica["state"] == "RECOVERING" and card is not None and card.ready_at > 0),
                stopping=replica["state"] == "STOPPING",
                outdated=card is not None and card.digest != wanted,
                node=replica.get("node_id"),
                actor=replica.get("actor_id"),
                card=card,
                age_s=time.time() - replica["start_time_s"],
            )
        )
    return tuple(views)


def _need(deployment: Details, config: ModelConfig) -> Need:
    if config.nodes > 1:
        return Need.of(config)  # Serve's details leave out placement groups.
    settings = deployment["deployment_config"]
    options = settings.get("ray_actor_options") or {}
    resources = {"CPU": options.get("num_cpus", 1), "GPU": options.get("num_gpus") or 0}
    resources |= options.get("resources") or {}
    labels = dict(options.get("label_selector") or {})
    if accelerator := options.get("accelerator_type"):
        labels[ACCELERATOR_LABEL] = accelerator
    return Need({name: n for name, n in resources.items() if n}, labels)


def cause(message: str) -> str:
    """The explanation at the end of one of Serve's tracebacks."""
    _, found, ours = message.rpartition("serve_app.errors.")
    if found:
        return ours.partition(": ")[2].strip()
    lines = message.strip().splitlines()
    return lines[-1] if lines else ""


def _unstated_host() -> str:
    # What Serve falls back to. It decides whether keys are required, so it must not be guessed.
    return str(HTTPOptions().host)
