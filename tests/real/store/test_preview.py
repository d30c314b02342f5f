"""Previews of safetensors models, beside their real conversions."""

import os
import subprocess
from functools import partial

import pytest

from serve_app.engine.install.quantize import quantize
from serve_app.store.conversion import QUANTISED
from tests.support import checkpoints
from tests.support.store import contents

CHECKPOINTS = {
    "llama": checkpoints.llama,
    "tied": partial(checkpoints.llama, tied=True),
    "embedder": checkpoints.bert,
    "reranker": partial(checkpoints.bert, reranker=True),
}


def figures(engine, weights):
    argv = [engine.tool("llama-fit-params"), "-m", weights, "-c", "65536", "--fit-print", "on"]
    env = {**os.environ, **engine.env}
    return subprocess.run(argv, env=env, check=True, capture_output=True, text=True).stdout


def publish(hub, checkpoint, folder):
    folder.mkdir()
    checkpoint.save(folder)
    hub.publish("org/tiny", contents(folder))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_q8_0_is_foreseen_exactly(engine, world, hub, tmp_path, name):
    publish(hub, CHECKPOINTS[name](), tmp_path / "tiny")
    model = world.preview("org/tiny:Q8_0")
    real = world.get("org/tiny:Q8_0", quantize=partial(quantize, engine))
    sizes = [{t.name: t.size for t in m.content[0].tensors} for m in (model, real)]
    assert sizes[0] == sizes[1]
    assert figures(engine, model.weights) == figures(engine, real.weights) != ""


def test_every_other_type_is_foreseen_closely(engine, world, hub, tmp_path):
    publish(hub, checkpoints.llama(), tmp_path / "tiny")
    for kind in QUANTISED:
        model = world.preview(f"org/tiny:{kind}")
        real = world.get(f"org/tiny:{kind}", quantize=partial(quantize, engine))
        assert model.weights != real.weights
        assert model.size_bytes == pytest.approx(real.size_bytes, rel=0.05), kind


def test_the_header_of_a_real_gguf_gives_the_same_figures(engine, chat_gguf, world, hub):
    hub.publish("org/repo", {chat_gguf.name: chat_gguf})
    model = world.preview("org/repo")
    assert hub.served < 2 * model.content[0].data_start
    assert figures(engine, model.weights) == figures(engine, chat_gguf) != ""
