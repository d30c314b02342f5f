"""The parts of a round that run on other servers, with no Drover running."""

import contextlib
import tempfile

from benchmarks import measures, rivals
from benchmarks.load import Target
from tests.support import fake_engine
from tests.support.api_clients import CHAT, user
from tests.support.cluster import ROOT, Cluster
from tests.support.waiting import until

RELAYS = {
    "plain Serve relay": {},
    "plain relay, Serve's fastest settings": {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"},
}


def relay(results):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stub = [
            fake_engine.launcher(folder),
            "--model",
            "stub",
            "-np",
            "640",
            "-c",
            str(640 * 1024),
        ]
        instant = stack.enter_context(rivals.bare([*stub[:3], "-np", "4", "-c", "4096"]))
        paced = stack.enter_context(rivals.bare([*stub, "--fake-tps", str(measures.STUB_RATE)]))
        measures.relay(results, "no relay", instant, paced)

        urls = {"instant": instant.url, "paced": paced.url}
        app = {"name": "plain", "import_path": "benchmarks.plain_relay:build", "args": urls}
        for server, env in RELAYS.items():
            with Cluster(folder, haproxy=bool(env), env=env | {"PYTHONPATH": str(ROOT)}) as cluster:
                cluster.start(app)
                _wait_for_relay(cluster)
                measures.relay(results, server, *(Target(cluster.url, name) for name in urls))


def _wait_for_relay(cluster):
    until(lambda: cluster.details()["applications"]["plain"]["status"] == "RUNNING")
    until(
        lambda: cluster.clients("instant").post(CHAT, messages=user("Hi"), max_tokens=1).is_success
    )
