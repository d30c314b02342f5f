"""Every config in configs/ passes Serve's schema and ours, and the RayService is consistent."""

from configparser import ConfigParser
from importlib.metadata import version
from pathlib import Path

import pytest
from ray.serve.schema import ServeDeploySchema

from serve_app.cli.review import review
from serve_app.cluster.state.views import Node, Requirements
from serve_app.config.file import load
from serve_app.config.ingress import IngressConfig
from tests.support.configs import FOLDER, KUBERAY, manifests

SPEC = manifests()["RayService"]["spec"]
CLUSTER = SPEC["rayClusterConfig"]
GROUPS = {"head": CLUSTER["headGroupSpec"]} | {
    group["groupName"]: group for group in CLUSTER["workerGroupSpecs"]
}


def container(group):
    return group["template"]["spec"]["containers"][0]


def variables(group):
    return {
        item["name"]: item.get("value", item.get("valueFrom")) for item in container(group)["env"]
    }


def node(name):
    group = GROUPS[name]
    limits = container(group)["resources"]["limits"]
    cpus = float(group["rayStartParams"].get("num-cpus", limits["cpu"]))
    total = {"CPU": cpus, "GPU": float(limits.get("nvidia.com/gpu", 0))}
    return Node(id=name, total=total, available=total, labels=group.get("labels", {}))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.yaml")), ids=lambda path: path.name)
def test_it_is_valid_with_no_warning_and_documented(path):
    file = load(path)
    assert len(ServeDeploySchema.model_validate(file.data).applications) == len(file.models) + 1
    assert review(file) == []
    assert f"`{path.name}`" in (FOLDER.parent / "docs/deployment.md").read_text()


def test_the_single_machine_configs_fit_what_they_promise():
    def total(name, key):
        return sum(getattr(model, key) for model in load(FOLDER / name).models.values())

    assert (total("cpu.yaml", "cpus"), total("cpu.yaml", "gpus")) == (2, 0)
    assert total("gpu.yaml", "gpus") == total("shared-gpu.yaml", "gpus") == 1


def test_each_model_has_one_worker_group_and_none_fits_the_head():
    models = load(KUBERAY).models
    homes = {n: [g for g in GROUPS if Requirements.of(m).suits(node(g))] for n, m in models.items()}
    assert homes == {"chat": ["gpu"], "embed": ["cpu"]}
    assert GROUPS["gpu"]["maxReplicas"] > models["chat"].autoscaling["max_replicas"]
    assert CLUSTER["rayVersion"] == version("ray")


@pytest.mark.parametrize("name", GROUPS)
def test_a_pod_outlives_its_drain_and_has_the_volume_and_the_secrets(name):
    file, pod, env = load(KUBERAY), GROUPS[name]["template"]["spec"], variables(GROUPS[name])
    drain = max(app.drain_timeout_s for app in (*file.models.values(), *file.ingresses.values()))
    node_drain = int(env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
    assert drain < node_drain < pod["terminationGracePeriodSeconds"]
    assert drain < SPEC["rayClusterDeletionDelaySeconds"]
    assert drain < int(env["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"])

    (volume,), (mount,) = pod["volumes"], container(GROUPS[name])["volumeMounts"]
    claim = manifests()["PersistentVolumeClaim"]["metadata"]["name"]
    assert (mount["name"], volume["persistentVolumeClaim"]["claimName"]) == (volume["name"], claim)
    assert f"VOLUME {mount['mountPath']}\n" in (FOLDER.parent / "Dockerfile").read_text()
    assert "secretKeyRef" in env["DROVER_API_KEYS"] and "secretKeyRef" in env["HF_TOKEN"]
    assert env == variables(GROUPS["head"])


def test_this_ray_reads_the_variables_that_the_pods_set():
    from ray._private import node, ray_constants
    from ray.serve._private import constants

    known = "".join(
        Path(module.__file__).read_text() for module in (node, ray_constants, constants)
    )
    for name in variables(GROUPS["head"]):
        # Lower-case names are settings of Ray's C++ core.
        assert not (name.startswith("RAY_") and name.isupper()) or f'"{name}"' in known


def test_the_systemd_unit_reloads_and_outlasts_a_drain():
    unit = ConfigParser(interpolation=None)
    unit.read_string((FOLDER / "drover.service").read_text())
    service = unit["Service"]
    assert service["ExecStart"].endswith("/drover serve") and "-HUP" in service["ExecReload"]
    assert int(service["TimeoutStopSec"]) > IngressConfig().drain_timeout_s
