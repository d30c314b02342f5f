"""`drover serve` with one real model, on a private cluster."""

import subprocess
from contextlib import contextmanager

import yaml

from serve_app.cluster.launcher.local_node import free_port
from tests.support.cluster import BIN, ingress_app, model_app


@contextmanager
def launched(folder, host="127.0.0.1"):
    port = free_port()
    config = {"http_options": {"host": host, "port": port}}
    config["applications"] = [ingress_app(), model_app("chat")]
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [BIN / "drover", "serve", folder / "serve.yaml"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **output) as launcher:
        try:
            yield launcher, f"http://{host}:{port}/ready"
        finally:
            launcher.kill()
