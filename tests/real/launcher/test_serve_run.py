"""The daily commands on a server that Serve's own command started."""

import os
import subprocess

from serve_app.cluster.launcher.local_node import QUIET
from tests.support.cluster import BIN, Cluster, ingress_app, model_app
from tests.support.waiting import until


def test_they_find_it_and_need_no_key(tmp_path, chat_gguf, embed_gguf):
    def drover(*words):
        # As from a user's shell, which has none of the cluster's settings and no API key.
        plain = {name: value for name, value in os.environ.items() if name not in QUIET}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run([BIN / "drover", *words], env=plain, timeout=120, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with Cluster(tmp_path, num_cpus=2) as cluster:
        file = cluster.write("serve.yaml", [ingress_app(), model_app("chat", default_max_tokens=4)])
        command = [BIN / "serve", "run", "--address", cluster.address, file]
        with subprocess.Popen(command, env=cluster.env) as server:
            try:
                until(lambda: cluster.listed().get("chat", {}).get("state") == "ready")
                engines = cluster.engines("chat")
                assert drover("run", "chat", "Hello").strip()
                assert drover("add", embed_gguf, "--name", "embed") == "embed\n"
                assert cluster.clients().openai.embeddings.create(model="embed", input="Hi").data
                assert "embed requests: key=env-1" in drover("logs", "embed")
                assert cluster.engines("chat") == engines
                drover("stop")
                assert server.poll() is not None
            finally:
                server.kill()
