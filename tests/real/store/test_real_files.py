"""Real models, split by llama.cpp's own tool and loaded by the real engine."""

import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import gguf
import psutil
import pytest

from serve_app.cluster.planning.engine_plan import sized, sizer_for, unsized
from serve_app.config.model import ModelConfig
from serve_app.engine.install.quantize import quantize
from serve_app.errors import ModelError
from serve_app.store.verify import verify_file
from tests.support import checkpoints
from tests.support.waiting import until


@contextmanager
def serving(engine, weights):
    """A function that completes a prompt, the engine's log, and its process."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        address, log = f"{folder}/engine.sock", Path(folder, "log")
        flags = ["-m", weights, "--host", address, "-c", "4096", "-np", "1", "-t", "1", "-lv", "4"]

        def call(path, body=None):
            connection = http.client.HTTPConnection("localhost")
            with socket.socket(socket.AF_UNIX) as connection.sock:
                connection.sock.connect(address)
                connection.request("POST" if body else "GET", path, body and json.dumps(body))
                return json.load(connection.getresponse())

        def ready():
            assert process.poll() is None, log.read_text()
            with suppress(OSError):
                return call("/health").get("status") == "ok"

        argv, env = [engine.path, *flags], {**os.environ, **engine.env}
        with log.open("w") as out, subprocess.Popen(argv, env=env, stderr=out) as process:
            try:
                until(ready, timeout_s=120)
                yield partial(call, "/completion"), log, process
            finally:
                process.kill()


def test_headers_of_the_real_models(chat_gguf, embed_gguf, rerank_gguf, world):
    chat, embed, rerank = (world.get(path).header for path in (chat_gguf, embed_gguf, rerank_gguf))
    assert (chat.task, embed.task, rerank.task) == ("generate", "embed", "rerank")
    assert (chat.layers, chat.trained_context) == (30, 8192)
    metadata = verify_file(chat_gguf).metadata
    assert len(metadata["tokenizer.ggml.tokens"]) == 49152
    assert "<|im_start|>" in metadata["tokenizer.chat_template"]
    assert embed.trained_context == 512


@pytest.mark.parametrize("kind", ["Q4_K_M", "BF16"])
def test_tensor_extents_agree_with_the_gguf_library(engine, world, tmp_path, kind):
    (folder := tmp_path / "checkpoint").mkdir()
    checkpoints.llama().save(folder)
    path = world.get(f"{folder}:{kind}", quantize=partial(quantize, engine)).weights
    ours, theirs = verify_file(path), gguf.GGUFReader(path)
    assert theirs.fields["general.file_type"].contents() == gguf.LlamaFileType[f"MOSTLY_{kind}"]
    assert [(t.name, ours.data_start + t.offset, t.size) for t in ours.tensors] == [
        (t.name, t.data_offset, t.n_bytes) for t in theirs.tensors
    ]


def test_a_split_model_from_the_hub_loads_and_its_memory_is_foreseen(
    engine, chat_gguf, world, hub, tmp_path, monkeypatch
):
    (folder := tmp_path / "split").mkdir()
    split = ["--split-max-size", "60M", "--no-tensor-first-split", chat_gguf, folder / "m-Q8_0"]
    env = {**os.environ, **engine.env}
    subprocess.run([engine.tool("llama-gguf-split"), *split], env=env, check=True)
    shards = sorted(folder.iterdir())
    assert len(shards) >= 3
    hub.publish("org/repo", {f"Q8_0/{shard.name}": shard for shard in shards})

    model = world.get("org/repo:q8_0")
    assert model.header == world.get(chat_gguf).header
    with serving(engine, model.weights) as (complete, log, process):
        prompt = {"prompt": "The capital of France is", "n_predict": 4, "temperature": 0}
        assert "Paris" in complete(prompt)["content"]
        kv_mib = float(re.search(r"KV buffer size = +([\d.]+) MiB", log.read_text())[1])
        used = psutil.Process(process.pid).memory_info().rss
    config = ModelConfig(source="org/repo", slots=1, prompt_cache=0)
    foreseen = sized(sizer_for(unsized("m", config, engine, model), print)).footprint
    assert foreseen.kv_cache == kv_mib * 2**20
    # The compute buffers are reserved for the largest batch, and this short prompt touched few.
    assert foreseen.weights + foreseen.kv_cache < used < foreseen.total

    os.truncate(model.content[2].path, model.content[2].size - 100)
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    with pytest.raises(ModelError, match=f"{shards[2].name} is cut off"):
        world.get("org/repo:q8_0")
