"""Which releases of Drover can share a cluster: those whose messages have the same version."""

from serve_app.cluster.ray_compat import gcs
from serve_app.cluster.state import gcs_store
from serve_app.errors import ConfigError

PROTOCOL = 1
"""Of what passes between an ingress and a replica. The first release had no number, and is 0."""


def mismatch(other: str, protocol: int) -> str:
    return (
        f"{other} on this cluster runs {'an older' if protocol < PROTOCOL else 'a newer'} release "
        f"of Drover, whose messages are version {protocol} and not {PROTOCOL}. The two can't call "
        "each other: restart the cluster with one release on every node"
    )


def check_ingresses() -> None:
    """For a replica that starts. Its refusal leaves the old ones serving. Blocks."""
    for traffic in gcs_store.read().traffic.values():
        if traffic.protocol != PROTOCOL and gcs.actor_is_alive(traffic.actor):
            raise ConfigError(mismatch("an ingress", traffic.protocol))


def check_replicas() -> None:
    """For an ingress that starts. Blocks."""
    for report in gcs_store.read().reports.values():
        if report.protocol != PROTOCOL and report.ready_at and gcs.actor_is_alive(report.actor):
            raise ConfigError(mismatch(f"the model {report.model}", report.protocol))
