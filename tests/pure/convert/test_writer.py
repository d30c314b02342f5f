import errno
import subprocess
import sys

import gguf
import numpy as np
import pytest

from serve_app.errors import ModelError
from serve_app.store.convert.preflight import CONVERTER_VERSION
from serve_app.store.convert.writer import convert
from tests.support.checkpoints import bert, llama

UP = "model.layers.1.mlp.up_proj.weight"


def converted(folder, **options):
    convert(folder, folder / "out.gguf", name="tiny", **options)
    return (folder / "out.gguf").read_bytes()


def refusal(folder):
    with pytest.raises(ModelError) as caught:
        converted(folder)
    assert not (folder / "out.gguf").exists()
    return caught.value.message


@pytest.mark.parametrize(
    ("stored", "dtype", "error"),
    [("F32", "F32", 0), ("F16", "F16", 2**-11), ("BF16", "BF16", 2**-7), ("F32", "BF16", 2**-8)],
)
def test_numbers_survive_in_each_type(stored, dtype, error, tmp_path):
    checkpoint = bert()
    converted(checkpoint.save(tmp_path, stored), dtype=dtype)
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    table = tensors["token_embd.weight"]
    expected = checkpoint.tensors["embeddings.word_embeddings.weight"].astype(np.float32)
    found = gguf.dequantize(table.data, table.tensor_type)
    np.testing.assert_allclose(found, expected, rtol=error, atol=error * 1e-4)
    assert table.tensor_type.name == dtype
    assert tensors["blk.0.attn_q.bias"].tensor_type.name == "F32"
    assert reader.fields["drover.converter_version"].contents() == CONVERTER_VERSION


def test_shards_give_the_same_file_and_progress_counts_every_tensor(tmp_path):
    calls = []
    whole = converted(llama().save(tmp_path / "one"), on_tensor=lambda *call: calls.append(call))
    assert converted(llama().save(tmp_path / "three", shards=3)) == whole
    assert calls == [(done, 21) for done in range(1, 22)]


def test_harmless_extras_change_nothing(tmp_path):
    checkpoint = llama(tied=True)
    plain = converted(checkpoint.save(tmp_path / "plain"))
    checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["model.embed_tokens.weight"]
    checkpoint.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8)
    assert converted(checkpoint.save(tmp_path / "extras")) == plain


def test_older_bert_names_give_the_same_file(tmp_path):
    checkpoint = bert()
    plain = converted(checkpoint.save(tmp_path / "plain"))
    checkpoint.tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in checkpoint.tensors.items()
    } | {"cls.predictions.bias": np.ones(4)}
    assert converted(checkpoint.save(tmp_path / "older")) == plain


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("model.layers.0.self_attn.q_proj.bias", np.ones(64), "cannot place"),
        ("model.layers.2.mlp.up_proj.weight", np.ones((96, 64)), "cannot place"),
        ("lm_head.weight", None, "lacks"),
        (UP, np.ones((64, 96)), "shape"),
        (UP, np.ones((96, 64), np.int8), "I8"),
        (UP, np.full((96, 64), np.nan), "NaN"),
        (UP, np.full((96, 64), 1e5), ":BF16"),
    ],
)
def test_a_wrong_tensor_is_named(name, values, cause, tmp_path):
    checkpoint = llama()
    checkpoint.tensors[name] = values
    if values is None:
        del checkpoint.tensors[name]
    message = refusal(checkpoint.save(tmp_path))
    assert name in message
    assert cause in message


def test_a_tied_output_that_differs_is_refused(tmp_path):
    checkpoint = llama()
    checkpoint.config["tie_word_embeddings"] = True
    assert "they differ" in refusal(checkpoint.save(tmp_path))


def test_a_reranker_whose_embeddings_use_every_direction_is_refused(tmp_path):
    checkpoint = bert(reranker=True)
    checkpoint.config["vocab_size"] = 2000
    words = np.random.default_rng(0).normal(0, 1, (2000, 96))
    checkpoint.tensors["bert.embeddings.word_embeddings.weight"] = words
    assert "token types" in refusal(checkpoint.save(tmp_path))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:100], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs"),
        (lambda data: b"<!DOCTYPE html>" + data, "not a safetensors"),
        (lambda data: data[:8] + b"[" + data[9:], "not a safetensors"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "wrong extent"),
    ],
)
def test_a_damaged_shard_is_named(spoil, cause, tmp_path):
    shard = llama().save(tmp_path, shards=2) / "model-00002.safetensors"
    shard.write_bytes(spoil(shard.read_bytes()))
    message = refusal(tmp_path)
    assert shard.name in message
    assert cause in message


def test_a_failed_write_keeps_its_error_number_and_leaves_nothing(tmp_path):
    code = """
import resource, sys
from pathlib import Path
from serve_app.store.convert.writer import convert
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
try:
    convert(Path(sys.argv[1]), Path(sys.argv[1], "out.gguf"), name="tiny")
except OSError as error:
    print(error.errno)
"""
    printed = subprocess.check_output([sys.executable, "-Bc", code, llama().save(tmp_path)])
    assert int(printed) == errno.EFBIG
    assert not (tmp_path / "out.gguf").exists()
