"""The two builders that a Serve config names. All of Serve's settings are chosen here."""

from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from serve_app.cluster.ray_compat.gcs import HEAD_RESOURCE
from serve_app.cluster.ray_compat.start_worker import NO_GRPC_PROXY, one_loop
from serve_app.cluster.scaling import preload
from serve_app.cluster.scaling.autoscaling import ingress_scaling, model_scaling
from serve_app.cluster.state.serve_details import MARK
from serve_app.cluster.state.views import Requirements
from serve_app.config.ingress import IngressConfig
from serve_app.config.model import ModelConfig
from serve_app.engine.calls import accepted_calls
from serve_app.engine.options.user_args import check_engine_args
from serve_app.errors import ConfigError
from serve_app.store.source import parse_source

_ROUTER: dict[str, Any] = {
    "request_router_class": "serve_app.cluster.routing.by_name:CacheRouter",
    "initial_backoff_s": 0.01,
    "max_backoff_s": 0.1,
}


def build_ingress(args: dict[str, Any]) -> serve.Application:
    """The HTTP endpoint. It finds the model applications by itself."""
    from serve_app.cluster.deployments.ingress import Ingress

    config = IngressConfig.parse(args)
    options: dict[str, Any] = {"num_cpus": 0, "runtime_env": _runtime_env()}
    if not config.autoscaling:
        # A lone ingress would take every open request down with a worker node.
        options["resources"] = {HEAD_RESOURCE: 0.001}
    deployment: serve.Deployment = serve.deployment(
        serve.ingress()(Ingress),
        name="Ingress",
        user_config={MARK: "ingress"},
        # The API has its own limits per model and per key, and answers them in OpenAI's shape.
        max_ongoing_requests=100_000,
        max_constructor_retry_count=3,
        ray_actor_options=options,
        **_lifecycle(config.drain_timeout_s),
    )
    if scaling := ingress_scaling(config.autoscaling):
        deployment = deployment.options(autoscaling_config=scaling)
    return deployment.bind(args)


def build_model(args: dict[str, Any]) -> serve.Application:
    """One model: autoscaled replicas that each own a llama-server."""
    from serve_app.cluster.deployments.model import Model
    from serve_app.cluster.deployments.replica import Replica

    config = ModelConfig.parse(args)
    check_model(config)
    replica = serve.deployment(
        Replica,
        name="Replica",
        autoscaling_config=model_scaling(config),
        max_ongoing_requests=accepted_calls(config.slots),
        max_constructor_retry_count=1000,
        request_router_config=RequestRouterConfig(**_ROUTER),
        **_placement(config),
        **_lifecycle(config.drain_timeout_s),
    )
    model = serve.deployment(
        Model,
        name="Model",
        user_config={MARK: args},
        autoscaling_config={"min_replicas": 0, "max_replicas": 1},
        ray_actor_options={"num_cpus": 0},
    )
    return model.bind(replica.bind(args))


def check_model(config: ModelConfig) -> None:
    """Refuses what can never start, without touching the model or the engine."""
    check_engine_args(config.engine_args)
    _check_source("source", config.source)
    _check_source("revision", config.source, config.revision)
    extras = [("mmproj", config.mmproj), ("draft", config.draft)]
    for key, source in (*extras, *(("lora", adapter) for adapter in config.lora)):
        if source:
            _check_source(key, source)
    model_scaling(config)


def _check_source(key: str, source: str, revision: str | None = None) -> None:
    try:
        parse_source(source, revision)
    except ConfigError as error:
        raise ConfigError(f"{key}: {error.message}") from None


def _placement(config: ModelConfig) -> dict[str, Any]:
    options: dict[str, Any] = {"num_cpus": config.cpus, "num_gpus": config.gpus}
    options["runtime_env"] = _runtime_env()
    if config.nodes > 1:
        first = Requirements.of(config)
        needs = [first, *[first.further] * (config.nodes - 1)]
        # The replica takes the first bundle, and puts an actor in each of the others.
        return {
            "ray_actor_options": options,
            "placement_group_strategy": "STRICT_SPREAD",
            "placement_group_bundles": [dict(need.resources) for need in needs],
            "placement_group_bundle_label_selector": [dict(need.labels) for need in needs],
        }
    if config.node_labels:
        options["label_selector"] = config.node_labels
    if config.accelerator_type:
        options["accelerator_type"] = config.accelerator_type
    return {"ray_actor_options": options}


def _lifecycle(drain_timeout_s: float) -> dict[str, Any]:
    return {
        "graceful_shutdown_timeout_s": drain_timeout_s,
        "graceful_shutdown_wait_loop_s": 0.1,
        "health_check_period_s": 1,
        "max_surge_percent": 25,
        # Drover logs one line of its own for each request.
        "logging_config": {"enable_access_log": False},
    }


def _runtime_env() -> dict[str, Any]:
    # A deployment's own runtime_env replaces its application's, which is the one this runs in.
    inherited = dict(ray.get_runtime_context().runtime_env) if ray.is_initialized() else {}
    ours = one_loop() | NO_GRPC_PROXY
    env = inherited | {"env_vars": inherited.get("env_vars", {}) | ours}
    return env | {"env_vars": env["env_vars"] | preload.variables(env)}
