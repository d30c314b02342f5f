"""Made-up fleets, and the API serving their status."""

from contextlib import contextmanager

from serve_app.api.status.routes import status_routes
from serve_app.cluster.state.records import (
    EngineProcess,
    ModelTraffic,
    ReplicaCap,
    ReplicaReport,
    Traffic,
)
from serve_app.cluster.state.status import status_of
from serve_app.cluster.state.views import ClusterState, ModelView, Node, ReplicaView, Requirements
from serve_app.config.model import ModelConfig
from tests.support.local_api import serving

NODES = (
    Node("a1" * 28, {"CPU": 16}, {"CPU": 12}),
    Node("b2" * 28, {"CPU": 32, "GPU": 4}, {"CPU": 24, "GPU": 1.5}),
)
CPU = EngineProcess(node="10.0.0.1", pid=71, build="b100", threads=4, cores=(0, 1, 2, 5))
GPU = EngineProcess(node="10.0.0.2", pid=72, build="b100", threads=1, gpus=("0", "1"))


def replica(name, *members, state="ready", **report):
    report = ReplicaReport(digest="d", state=state, members=members, **report)
    return ReplicaView(name, running=state in ("ready", "asleep"), node=NODES[0].id, report=report)


def view(name, *replicas, cap=None, unplaceable="", **settings):
    config = ModelConfig.parse({"source": "/secret/m.gguf"} | settings)
    return ModelView(
        name, config, "d", Requirements({"CPU": 1}), replicas, cap=cap, unplaceable=unplaceable
    )


def traffic(model, **ingresses):
    """Each ingress replica's requests in flight, requests ended and tokens."""
    return {
        name: Traffic(
            models={model: ModelTraffic(in_flight=now, requests=ended, generated_tokens=tokens)}
        )
        for name, (now, ended, tokens) in ingresses.items()
    }


def cluster_of(*models, traffic=None):
    ingresses = {"ingress": (ReplicaView("i1", running=True), ReplicaView("i2", running=True))}
    return ClusterState(
        {m.name: m for m in models}, NODES, ingresses=ingresses, traffic=traffic or {}
    )


def varied(reason="the engine exited with code 1:\n  unknown model architecture"):
    """A model in every state."""
    return cluster_of(
        view(
            "chat",
            replica("r1", CPU, busy=3),
            replica("r2", CPU, GPU, busy=1),
            aliases=["gpt"],
            task="generate",
        ),
        view("broken", replica("r3", state="failed", reason=reason)),
        view("embed", replica("r4", CPU, state="asleep"), task="embed", context=512),
        view("large", ReplicaView("r5"), unplaceable="no node has 8 GPU"),
        view("loading", replica("r6", GPU, state="starting", reason="loading m.gguf")),
        view("yielded", cap=ReplicaCap(replicas=0, claimant="loading", had=0, owner="i1")),
        traffic=traffic("chat", i1=(3, 10, 1000), i2=(2, 5, 500)),
    )


@contextmanager
def showing(backend, shown, **settings):
    """Like `serving`, with the status of whatever the test puts in `api.cluster`."""
    with serving(backend, **settings) as api:
        api.cluster, api.status, api.pages = shown, {}, []

        async def read():
            return status_of(api.cluster).model_copy(update=api.status)

        async def scrape():
            return api.pages

        api.app.router.routes += status_routes(api.service, read, scrape)
        yield api
