"""The ingress's memory while /v1/batches runs small and large files on the stub engine.

Run it on Linux, from the repository's root: python -m benchmarks.stored_batch [--serve-proxy]
"""

import json
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support import fake_engine
from tests.support.cluster import Cluster, ingress_app, model_app

CASES = (5000, 50_000)
PROMPT_BYTES = 3880


def write_input(path, count):
    with path.open("w") as file:
        for n in range(count):
            body = {"model": "stub", "prompt": f"{n} ".ljust(PROMPT_BYTES, "x"), "max_tokens": 1}
            line = {"custom_id": f"c{n}", "method": "POST", "url": "/v1/completions", "body": body}
            file.write(json.dumps(line) + "\n")


@contextmanager
def peak_mb(process):
    """Yields a list whose one entry is the highest resident size so far."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss / 1e6)

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    done.set()


def run(sdk, path, count):
    with path.open("rb") as source:
        file = sdk.files.create(file=source, purpose="batch")
    batch = sdk.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    while batch.status in ("validating", "in_progress", "finalizing"):
        time.sleep(2)
        batch = sdk.batches.retrieve(batch.id)
    with sdk.files.with_streaming_response.content(batch.output_file_id) as output:
        ids = [json.loads(line)["custom_id"] for line in output.iter_lines()]
    with sdk.files.with_streaming_response.content(file.id) as back:
        size = sum(map(len, back.iter_bytes()))
    if ids != [f"c{n}" for n in range(count)] or size != path.stat().st_size:
        sys.exit(f"the files are not whole: {batch}")


def main():
    haproxy = "--serve-proxy" not in sys.argv
    with tempfile.TemporaryDirectory() as name, Cluster(name, haproxy=haproxy) as cluster:
        folder = Path(name)
        stub = {"DROVER_LLAMA_SERVER": str(fake_engine.launcher(folder))}
        cluster.start(ingress_app(state_dir=name), model_app("stub", env=stub, slots=32))
        cluster.ready("stub")
        deployments = cluster.details()["applications"]["ingress"]["deployments"]
        ingress = psutil.Process(deployments["Ingress"]["replicas"][0]["pid"])
        print("| requests | file | the ingress's peak | seconds |\n| --- | --- | --- | --- |")
        for count in CASES:
            write_input(path := folder / "in.jsonl", count)
            began = time.monotonic()
            with peak_mb(ingress) as peak:
                run(cluster.clients().openai, path, count)
            print(
                f"| {count:,} | {path.stat().st_size / 1e6:.0f} MB | {peak[0]:.0f} MB "
                f"| {time.monotonic() - began:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
