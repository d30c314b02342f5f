"""This release, deployed onto a cluster that runs the first one. It needs the git history."""

from contextlib import ExitStack, chdir

import pytest

from benchmarks.earlier import checked_out
from serve_app.cluster.state.serve_details import failure
from tests.support.cluster import Cluster, ingress_app, model_app, traffic
from tests.support.waiting import until

ADVICE = "restart the cluster with one release on every node"


@pytest.mark.timeout(600)
def test_the_first_release_goes_on_serving_and_the_error_says_to_restart(tmp_path, chat_gguf):
    env = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": ""}
    with ExitStack() as stack:
        first = {
            "runtime_env": {"env_vars": {"PYTHONPATH": stack.enter_context(checked_out("326f5aa"))}}
        }
        with chdir(tmp_path):  # Workers search their driver's folder first.
            cluster = stack.enter_context(Cluster(tmp_path, haproxy=True, env=env, num_cpus=4))
        cluster.start(ingress_app() | first, model_app("chat") | first)
        (old,) = cluster.ready("chat").running
        assert old.report.protocol == 0
        with traffic(cluster, "chat", pause_s=0.3) as served:
            cluster.put(ingress_app(), model_app("chat"))
            cause = until(lambda: failure(cluster.details()["applications"]["ingress"]), 200)
            assert "the model chat on this cluster runs an older release" in cause
            until(lambda: ADVICE in cluster.view("chat").model.reason)
            assert ADVICE in cause and ADVICE in cluster.clients().http.get("/status").text
            before = len(served)
            until(lambda: len(served) > before + 3)
        assert set(served) == {old.id}
