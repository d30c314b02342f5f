"""A bare llama-server on a converted file, and the `tokenizers` library to compare it with."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
from tokenizers import Tokenizer

from tests.support import assets


def hub_folder(source):
    """The checkpoint that a test model was converted from, in the Hugging Face cache."""
    return Path(assets.hub_file(source.partition(":")[0], "model.safetensors")).parent


def reference_tokenizer(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()


class Server:
    def __init__(self, client):
        self.client = client

    def post(self, path, **body):
        reply = self.client.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def tokenize(self, text):
        return self.post("/tokenize", content=text, add_special=True)["tokens"]

    def logprobs(self, ids, count):
        """The likeliest tokens to follow `ids`, each with its log-probability."""
        # The server reports nothing for half a character. The bias acts after what it reports.
        options = {"n_predict": 1, "n_probs": count, "temperature": 0, "logit_bias": [["a", 100]]}
        reply = self.post("/completion", prompt=ids, **options)
        top = reply["completion_probabilities"][0]["top_logprobs"]
        return {token["id"]: token["logprob"] for token in top}

    def embed(self, texts):
        return [row["embedding"] for row in self.post("/v1/embeddings", input=texts)["data"]]

    def rerank(self, query, documents):
        results = self.post("/rerank", query=query, documents=documents)["results"]
        return [row["relevance_score"] for row in sorted(results, key=lambda row: row["index"])]

    def healthy(self):
        with contextlib.suppress(httpx.TransportError):
            return self.client.get("/health").status_code == 200
        return False


@contextlib.contextmanager
def serving(engine, model, *args):
    with tempfile.TemporaryDirectory(prefix="drover-") as folder:
        socket, log = Path(folder, "e.sock"), Path(folder, "log")
        argv = [engine.path, "-m", model, "--host", socket, "-t", "1", "-np", "1"]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*argv, "-c", "512", "--no-warmup", *args],
                env={**os.environ, **engine.env},
                stdout=output,
                stderr=output,
            )
        try:
            transport = httpx.HTTPTransport(uds=str(socket))
            with httpx.Client(transport=transport, base_url="http://localhost", timeout=60) as c:
                server, deadline = Server(c), time.monotonic() + 60
                while not server.healthy():
                    running = process.poll() is None and time.monotonic() < deadline
                    assert running, log.read_text(errors="replace")[-2000:]
                    time.sleep(0.01)
                yield server
        finally:
            process.kill()
            process.wait()
