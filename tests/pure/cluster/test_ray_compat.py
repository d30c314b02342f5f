"""The private Ray API that Drover relies on, and that it is used in one package only."""

import ast
import inspect
import logging
import pickle
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import ray

import serve_app
from serve_app.cluster.ray_compat import (
    controller,
    fork_server,
    gcs,
    in_controller,
    proxy_guard,
    speedups,
    workers,
)
from serve_app.cluster.ray_compat.start_worker import FOLDER_VARIABLE
from serve_app.cluster.scaling import preload, spare_worker
from serve_app.cluster.scaling.autoscaling import model_scaling
from serve_app.cluster.state.records import WORKER_ENV_VARIABLE
from serve_app.config.model import ModelConfig

SERVE = "ray.serve._private"
ROUTER = "ray.serve.request_router:RequestRouter"
# Each callable, with how many arguments Drover passes by position (self included), and by name.
CALLS = {
    "ray.experimental.internal_kv:internal_kv_get_gcs_client": (0, ""),
    "ray._private.state:actors": (1, ""),
    "ray._private.state:GlobalState.get_cluster_config": (1, ""),
    "ray._private.state:jobs": (0, ""),
    "ray._private.state:available_resources_per_node": (0, ""),
    "ray._private.services:find_gcs_addresses": (0, ""),
    "ray._private.grpc_utils:init_grpc_channel": (2, ""),
    "ray._common.network_utils:build_address": (2, ""),
    "ray._common.utils:get_default_ray_temp_dir": (0, ""),
    "ray._private.authentication.http_token_authentication:get_auth_headers_if_auth_enabled": (
        1,
        "",
    ),
    "ray._private.node:Node.get_logs_dir_path": (1, ""),
    "ray._private.node:Node": (1, "head shutdown_at_exit spawn_reaper ray_init_cluster"),
    "ray._private.node:Node.start_api_server": (1, "include_dashboard raise_on_failure"),
    "ray._private.node:Node.get_gcs_client": (1, ""),
    "ray._private.node:Node.get_session_dir_path": (1, ""),
    "ray._private.node:Node.get_temp_dir_path": (1, ""),
    "ray._private.metrics_agent:PrometheusServiceDiscoveryWriter": (3, ""),
    "ray._private.metrics_agent:PrometheusServiceDiscoveryWriter.write": (1, ""),
    "ray._private.parameter:RayParams": (
        0,
        "node_ip_address dashboard_host dashboard_port dashboard_agent_listen_port min_worker_port "
        "max_worker_port object_store_memory gcs_address num_cpus num_gpus no_monitor "
        "setup_worker_path",
    ),
    "ray._private.authentication.authentication_token_setup:ensure_token_if_auth_enabled": (
        0,
        "create_token_if_missing",
    ),
    "ray.util.metrics:Counter._record": (3, ""),
    "ray.serve:get_deployment_handle": (2, "_check_exists"),
    "ray.serve.context:_get_global_client": (0, "raise_if_no_controller_running"),
    "ray.serve.context:_set_global_client": (1, ""),
    "ray.serve.context:_set_request_context": (0, "request_id"),
    "ray.serve.handle:DeploymentHandle._init": (1, "_run_router_in_separate_loop"),
    "ray.serve.handle:DeploymentHandle.options": (
        1,
        "method_name stream _by_reference request_serialization response_serialization",
    ),
    f"{SERVE}.api:serve_start": (
        0,
        "http_options proxy_location grpc_options global_logging_config global_tracing_config "
        "controller_options",
    ),
    f"{SERVE}.controller:ServeController.apply_config": (3, ""),
    f"{SERVE}.controller:ServeController._read_config_checkpoint": (1, ""),
    f"{SERVE}.proxy_state:ProxyState._set_status": (2, ""),
    f"{SERVE}.haproxy:HAProxyApi._start_and_wait_for_haproxy": (1, ""),
    f"{SERVE}.haproxy:HAProxyApi._retire_log_files": (2, ""),
    "ray._raylet:CoreWorker.get_event_loop": (3, ""),
    "ray.actor:ActorHandle._get_local_state": (1, ""),
    f"{SERVE}.controller:ServeController.get_serve_instance_details": (1, ""),
    f"{SERVE}.controller:ServeController.run_control_loop_step": (4, ""),
    f"{SERVE}.cluster_node_info_cache:ClusterNodeInfoCache.get_alive_node_ids": (1, ""),
    f"{SERVE}.router:RouterMetricsManager.update_deployment_config": (2, "curr_num_replicas"),
    f"{SERVE}.router:RouterMetricsManager._report_cached_metrics": (1, ""),
    f"{SERVE}.router:RouterMetricsManager._report_cached_metrics_forever": (1, ""),
    f"{SERVE}.metrics_utils:MetricsPusher.stop_tasks": (1, ""),
    f"{ROUTER}._probe_queue_lens": (3, ""),
    f"{ROUTER}._backoff": (2, ""),
    f"{ROUTER}._compute_backoff_s": (2, ""),
    f"{ROUTER}.on_request_routed": (4, ""),
    f"{ROUTER}.on_request_completed": (3, ""),
}
# Attributes that exist only on instances, and the code that sets them.
ATTRIBUTES = {
    "ray.serve.handle:_DeploymentResponseBase": "_replica_result_future",
    f"{SERVE}.replica_result:gRPCReplicaResult": "_actor_id",
    f"{SERVE}.client:ServeControllerClient": "_controller",
    "ray._private.node:Node": "_logs_dir all_processes",
    f"{SERVE}.proxy_state:ProxyStateManager": "_proxy_states",
    f"{SERVE}.haproxy": (
        "_haproxy _reload_lock _coalesce_task _target_groups_version _applied_target_groups_version"
    ),
    f"{SERVE}.haproxy:HAProxyApi": "_proc",
    f"{SERVE}.controller:ServeController": (
        "application_state_manager deployment_state_manager cluster_node_info_cache "
        "proxy_state_manager"
    ),
    f"{SERVE}.application_state:ApplicationStateManager": "_application_states",
    f"{SERVE}.deployment_state:DeploymentStateManager": "_deployment_states",
    f"{SERVE}.deployment_state:DeploymentState": "_replicas",
    f"{SERVE}.router:CurrentLoopRouter": "_asyncio_router",
    f"{SERVE}.router:AsyncioRouter": "_metrics_manager",
    f"{SERVE}.router:RouterMetricsManager": (
        "metrics_pusher _deployment_config _cached_metrics_task _cached_metrics_enabled"
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_ray_takes_the_arguments_that_drover_passes(name):
    positional, named = CALLS[name]
    inspect.signature(resolve_name(name)).bind(*range(positional), **dict.fromkeys(named.split()))


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_rays_objects_have_the_attributes_that_drover_reads(name):
    nodes = ast.walk(ast.parse(inspect.getsource(resolve_name(name))))
    stored = {n.attr for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store}
    assert set(ATTRIBUTES[name].split()) <= stored


def test_rays_constants_and_messages():
    assert resolve_name("ray._common.constants:HEAD_NODE_RESOURCE_NAME") == gcs.HEAD_RESOURCE
    assert isinstance(resolve_name("ray._private.ray_constants:ENABLE_RAY_CLUSTER"), bool)
    loop = inspect.getsource(resolve_name(f"{SERVE}.controller:ServeController.run_control_loop"))
    # A deploy is atomic only while Serve's own method never yields.
    apply = resolve_name(f"{SERVE}.controller:ServeController.apply_config")
    assert not inspect.iscoroutinefunction(apply)
    assert "self.run_control_loop_step(" in loop and "sleep(CONTROL_LOOP_INTERVAL_S)" in loop
    assert workers.hook_variable() and not workers.has_actor()
    common = resolve_name(f"{SERVE}.common")
    replica = common.ReplicaID("id", common.DeploymentID("Replica", "app"))
    assert replica.to_full_id_str() == "SERVE_REPLICA::app#Replica#id"
    request = resolve_name("ray.core.generated.node_manager_pb2:PrestartWorkersRequest")
    fields = {"language", "runtime_env_info", "keep_alive_duration_secs", "num_workers"}
    assert fields <= set(request.DESCRIPTOR.fields_by_name)
    store = resolve_name("ray._raylet:InnerGcsClient")
    for action in ("put", "get", "del", "keys", "multi_get"):
        assert callable(getattr(store, f"internal_kv_{action}"))


def private_uses(source):
    def private(name):
        return name.startswith("_") and not name.endswith("__")

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                first, *rest = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
                if first == "ray" and any(
                    private(p) or p in ("experimental", "core") for p in rest
                ):
                    yield alias.name
        elif isinstance(node, ast.Attribute) and private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls", "os", "ssl"):
                yield node.attr
        elif isinstance(node, ast.keyword) and private(node.arg or ""):
            yield node.arg


def test_only_ray_compat_uses_private_api():
    using = {
        path.parent.name
        for path in Path(serve_app.__file__).parent.rglob("*.py")
        if "import ray" in (source := path.read_text()) or "from ray" in source
        if any(private_uses(source))
    }
    assert using == {"ray_compat"}


@pytest.fixture
def warnings(monkeypatch, caplog):
    monkeypatch.setattr(speedups, "_off", False)
    monkeypatch.setenv(WORKER_ENV_VARIABLE, "digest")
    return lambda: [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


async def test_speed_ups_turn_off_with_one_line_on_another_ray(monkeypatch, warnings):
    monkeypatch.setattr(ray, "__version__", "2.99.0")
    monkeypatch.setenv(FOLDER_VARIABLE, "unused")
    monkeypatch.setattr(controller, "_client", lambda: pytest.fail("the controller was called"))
    for _ in range(2):
        assert preload.variables({}) == {}
        spare_worker.keep_one()
        await controller.run_rounds([0])
        assert controller.stamp(1, hurry=False) is None and fork_server.start() == {}
    (line,) = warnings()
    assert "off on Ray 2.99.0" in line


def test_they_also_turn_off_when_a_private_name_has_gone(monkeypatch, warnings):
    monkeypatch.delattr("ray._private.ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR")
    assert preload.variables({}) == preload.variables({}) == {}
    spare_worker.keep_one()
    (line,) = warnings()
    assert "WORKER_PROCESS_SETUP_HOOK_ENV_VAR" in line


def test_what_runs_in_the_controller_loads_where_drover_is_lacking():
    script = "import pickle, sys; sys.modules['serve_app'] = None; pickle.load(sys.stdin.buffer)"
    sent = ray.cloudpickle.dumps(
        (in_controller.deploy_if_unchanged, in_controller.pace, proxy_guard.install)
    )
    subprocess.run([sys.executable, "-c", script], input=sent, check=True)


def test_the_policy_loads_in_a_controller_that_lacks_drover():
    policy = model_scaling(ModelConfig(source="a/b")).policy
    script = """
import pickle, sys
sys.modules["serve_app"] = None
code, settings = pickle.load(sys.stdin.buffer)
policy = pickle.loads(code)(**settings)
assert policy._record.__globals__["kv"].get.__globals__["_NAMESPACE"] == b"drover"
"""
    sent = pickle.dumps((policy.get_serialized_policy_def(), policy.policy_kwargs))
    subprocess.run([sys.executable, "-c", script], input=sent, check=True)
