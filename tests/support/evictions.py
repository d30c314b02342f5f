"""Made-up clusters of one node, for decisions about eviction."""

from serve_app.cluster.state.records import ReplicaReport
from serve_app.cluster.state.views import ClusterState, ModelView, Node, ReplicaView, Requirements
from serve_app.config.model import ModelConfig

NOW = 1000.0
PENDING = ReplicaView("pending")


def running(node="n", used=0.0, ready=1.0, state="ready", **more):
    report = ReplicaReport(digest="d", state=state, last_used=used, ready_at=ready)
    return ReplicaView(f"r{used}", running=state != "failed", node=node, report=report, **more)


def model(name, *replicas, need=None, **more):
    return ModelView(
        name, ModelConfig(source="a/b"), "d", Requirements(need or {"CPU": 2}), replicas, **more
    )


def cluster(*models, total=None, available=None, **more):
    node = Node("n", total or {"CPU": 4}, available or {})
    return ClusterState({m.name: m for m in models}, (node,), **more)
