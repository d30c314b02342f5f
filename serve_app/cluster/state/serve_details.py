"""Drover's applications, read from Serve's details and Drover's own records."""

import json
import logging
import time
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from serve_app.cluster.state import records
from serve_app.cluster.state.records import POLICY, WORKER_ENV_VARIABLE, StoredState, digest
from serve_app.cluster.state.views import (
    ACCELERATOR_LABEL,
    ClusterState,
    ModelView,
    Node,
    ReplicaView,
    Requirements,
    unplaceable,
)
from serve_app.config.file import kind_of
from serve_app.config.model import ModelConfig
from serve_app.errors import ConfigError

logger = logging.getLogger("drover.cluster")
Details = Mapping[str, Any]
MARK = "drover"
"""The `user_config` key that marks a root deployment as Drover's. A model's holds its `args`."""


def listed_replicas(details: Details) -> Iterator[str]:
    for app in details.get("applications", {}).values():
        for deployment in app["deployments"].values():
            yield from (replica["replica_id"] for replica in deployment["replicas"])


def cluster_state(
    details: Details, stored: StoredState, nodes: tuple[Node, ...], alive: Collection[str]
) -> ClusterState:
    """`alive` holds the id of every replica whose process exists or is on its way."""
    if not details:
        return ClusterState(nodes=nodes)
    models, ingresses, deleting = {}, {}, []
    for name, app in details["applications"].items():
        declared = kind_of((app.get("deployed_app_config") or {}).get("import_path"))
        if app["status"] == "DELETING":
            deleting.append(name)
        elif _mark(app, "Ingress"):
            ingresses[name] = _replicas(app["deployments"]["Ingress"], stored, "")
        elif declared == "ingress":
            ingresses[name] = ()
        elif (args := _mark(app, "Model")) and "Replica" in app["deployments"]:
            models[name] = _model(name, app, args, stored, nodes)
        elif declared == "model":
            models[name] = _unlisted_model(name, app, stored, alive)
    return ClusterState(
        models,
        nodes,
        details["http_options"]["host"],
        details["http_options"]["port"],
        ingresses,
        traffic={owner: traffic for owner, traffic in stored.traffic.items() if owner in alive},
        stale_keys=tuple(
            key for key in stored.keys if _is_stale(key, stored, models, nodes, alive)
        ),
        actors=frozenset(
            report.actor for replica, report in stored.reports.items() if replica in alive
        ),
        deleting=tuple(deleting),
        proxy_on_every_node=details.get("proxy_location") == "EveryNode",
    )


def _mark(app: Details, deployment: str) -> Any:
    settings = app["deployments"].get(deployment, {}).get("deployment_config", {})
    config = settings.get("user_config")
    return config.get(MARK) if isinstance(config, dict) else None


def _is_stale(
    key: str,
    stored: StoredState,
    models: Mapping[str, ModelView],
    nodes: tuple[Node, ...],
    alive: Collection[str],
) -> bool:
    kind, name, *rest = key.split("/", 3)
    kind += "/"
    if kind in (records.REPORT, records.TRAFFIC, records.RETIRE):
        return name not in alive
    if kind == records.CAP:
        return name not in models or stored.caps[name].owner not in alive
    if kind == records.SPARE:
        # An elastic model's replicas would only ask for a new spare worker at once.
        wanted = any(
            not (model.min_replicas and model.listed) or model.config.elastic
            for model in models.values()
        )
        return not wanted or all(node.id != name for node in nodes)
    if kind == records.PIN and name in models:
        model = models[name]
        return model.listed and rest[0] != model.digest
    return kind in (records.PIN, records.STARTED, records.MOVES) and name not in models


def failure(app: Details) -> str:
    """Why Serve gave up on an application, if it did."""
    if app["status"] != "DEPLOY_FAILED":
        return ""
    messages = [d["message"] for d in app["deployments"].values() if d["status"] != "HEALTHY"]
    return cause(next(filter(None, messages), app["message"])) or "Serve gave no reason"


def _unlisted_model(
    name: str, app: Details, stored: StoredState, alive: Collection[str]
) -> ModelView:
    """Serve is building its config, or could not. The replicas of an earlier one still serve."""
    created, started = int(app["last_deployed_time_s"]), stored.started.get(name)
    replicas = tuple(
        ReplicaView(replica, running=True, node=report.node, actor=report.actor, report=report)
        for replica, report in stored.reports.items()
        if report.model == name and report.ready_at and replica in alive
    )
    serving = started if replicas else None
    config = _parsed(serving.args if serving else app["deployed_app_config"].get("args") or {})
    return ModelView(
        name,
        config,
        digest(serving.args) if serving else "",
        Requirements.of(config),
        replicas,
        facts=serving.facts if serving else None,
        min_replicas=1,
        evictable=False,
        listed=False,
        failure=failure(app),
        created=created,
    )


def _model(
    name: str, app: Details, args: Details, stored: StoredState, nodes: tuple[Node, ...]
) -> ModelView:
    deployment, wanted = app["deployments"]["Replica"], digest(args)
    need = _need(deployment, _parsed(args))
    replicas = _replicas(deployment, stored, wanted)
    started = stored.started.get(name)
    if started and {r.outdated for r in replicas if r.running} == {True}:
        args = started.args  # The update is not serving yet, and may never.
    scaling = deployment["deployment_config"].get("autoscaling_config") or {}
    return ModelView(
        name,
        _parsed(args),
        wanted,
        need,
        replicas,
        facts=started.facts if started and digest(started.args) == digest(args) else None,
        target=deployment["target_num_replicas"],
        min_replicas=scaling.get("min_replicas", deployment["target_num_replicas"]),
        evictable=(scaling.get("policy") or {}).get("policy_function") == POLICY,
        failure=failure(app),
        unplaceable=unplaceable(need, nodes),
        cap=stored.caps.get(name),
        created=int(app["last_deployed_time_s"]),
        worker_env=_worker_env(deployment),
    )


def _worker_env(deployment: Details) -> str:
    options = deployment["deployment_config"].get("ray_actor_options") or {}
    variables = (options.get("runtime_env") or {}).get("env_vars") or {}
    return str(variables.get(WORKER_ENV_VARIABLE, ""))


def _parsed(args: Mapping[str, Any]) -> ModelConfig:
    return _parsed_json(json.dumps(args, default=str))


@lru_cache(maxsize=4096)
def _parsed_json(args: str) -> ModelConfig:
    try:
        return ModelConfig.parse(json.loads(args))
    except ConfigError as error:
        logger.info("A model's config can't be read: %s", error)
        # Bad, or from a newer release. Only the ingress's own limits fall back to defaults.
        return ModelConfig(source="unknown")


def _replicas(deployment: Details, stored: StoredState, wanted: str) -> tuple[ReplicaView, ...]:
    views = []
    for replica in deployment["replicas"]:
        report = stored.reports.get(replica["replica_id"])
        views.append(
            ReplicaView(
                replica["replica_id"],
                running=replica["state"] in ("RUNNING", "UPDATING", "PENDING_MIGRATION")
                or (
                    replica["state"] == "RECOVERING" and report is not None and report.ready_at > 0
                ),
                stopping=replica["state"] == "STOPPING",
                outdated=report is not None and report.digest != wanted,
                node=replica.get("node_id"),
                actor=replica.get("actor_id"),
                report=report,
                age_s=time.time() - replica["start_time_s"],
            )
        )
    return tuple(views)


def _need(deployment: Details, config: ModelConfig) -> Requirements:
    if config.nodes > 1:
        return Requirements.of(config)  # Serve's details leave out placement groups.
    settings = deployment["deployment_config"]
    options = settings.get("ray_actor_options") or {}
    resources = {"CPU": options.get("num_cpus", 1), "GPU": options.get("num_gpus") or 0}
    resources |= options.get("resources") or {}
    labels = dict(options.get("label_selector") or {})
    if accelerator := options.get("accelerator_type"):
        labels[ACCELERATOR_LABEL] = accelerator
    return Requirements({name: n for name, n in resources.items() if n}, labels)


def cause(message: str) -> str:
    """The explanation at the end of one of Serve's tracebacks."""
    _, found, ours = message.rpartition("serve_app.errors.")
    if found:
        return ours.partition(": ")[2].strip()
    lines = message.strip().splitlines()
    return lines[-1] if lines else ""
