"""One cluster of two nodes for all these tests, since starting one is slow."""

import pytest

from tests.support import assets
from tests.support.cluster import Cluster, ingress_app, model_app
from tests.support.waiting import until

STANDING = ("ingress", "smollm2", "minilm")


@pytest.fixture(scope="package")
def shared(tmp_path_factory, chat_gguf, embed_gguf):
    """Serve's defaults, started by a plain `serve run`. The head's two CPUs are left free."""
    folder = tmp_path_factory.mktemp("cluster")
    # A stock node would pass its `http_proxy` to gRPC like this. Nothing listens there.
    settings = {"env": {"grpc_proxy": "http://127.0.0.1:9"}, "include_dashboard": True}
    with Cluster(folder, num_cpus=2, labels={"role": "small"}, **settings) as cluster:
        cluster.add_node(
            "large",
            num_cpus=64,
            num_gpus=4,
            resources={"accelerator_type:L4": 1},
            labels={"ray.io/accelerator-type": "L4"},
        ).wait()
        apps = (
            ingress_app(),
            model_app("smollm2", on="large", aliases=["team/chat"], context=2048),
            model_app("minilm", on="large", source=assets.EMBED, context=512),
        )
        cluster.apps = {app["name"]: app for app in apps}
        file = cluster.write("standing.yaml")
        cluster.run("serve", "run", "--non-blocking", "--address", cluster.address, file)
        cluster.ready("smollm2")
        cluster.ready("minilm")
        yield cluster


@pytest.fixture
def cluster(shared):
    """The shared cluster. What a test adds to it is removed afterwards."""
    yield shared
    added = shared.apps.keys() - set(STANDING)
    if added:
        shared.drop(*added)
        until(lambda: not added & shared.details()["applications"].keys())
