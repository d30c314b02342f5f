"""Runs `drover runpod` in both of the SDK's local modes, on the real engine."""

import json
import subprocess

import httpx

from serve_app.cluster.launcher.local_node import free_port
from tests.support import assets
from tests.support.api_clients import Streamed, events_in, user
from tests.support.compat import runpod_command, serving_extras
from tests.support.local_api import EngineBackend
from tests.support.waiting import soon

JOB = {"messages": user("What is the capital of France?"), "max_tokens": 10, "temperature": 0}


def answers(client):
    try:
        return client.get("/openapi.json").is_success
    except httpx.TransportError:
        return False


def main():
    backend, port = EngineBackend(assets.binary()), free_port()
    backend.add("m", assets.gguf(assets.CHAT))
    with serving_extras(backend) as api:
        server = subprocess.Popen(runpod_command("--url", api.url, "--api-port", str(port)))
        try:
            once = runpod_command("--url", api.url, "--test_input", json.dumps({"input": JOB}))
            printed = subprocess.check_output(once, text=True, timeout=60)
            assert "completed successfully" in printed and "Paris" in printed, printed

            sdk = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
            soon(lambda: answers(sdk), 60)
            job = sdk.post("/run", json={"input": JOB | {"stream": True}}).json()
            parts = [part["output"] for part in sdk.post(f"/stream/{job['id']}").json()["stream"]]
            assert len(parts) > 4
            assert "Paris" in Streamed.of(events_in("".join(parts).split("\n"))).text()
        finally:
            server.kill()
            server.wait()
            backend.close()


if __name__ == "__main__":
    main()
