import pytest

from serve_app.config.model import ModelConfig
from serve_app.store.prepare import prepare
from tests.support.gguf_files import write_gguf

SHAPE = {
    "block_count": 6,
    "context_length": 8192,
    "embedding_length": 512,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
}


def model(tmp_path, arch="llama", own=None, tensors=None, **config):
    keys = {f"{arch}.{key}": value for key, value in {**SHAPE, **(own or {})}.items()}
    path = write_gguf(tmp_path / "m.gguf", arch=arch, keys=keys, tensors=tensors)
    return prepare(ModelConfig(source=str(path), **config), quantize=None)


def test_plain_facts(tmp_path):
    header = model(tmp_path).header
    assert (header.architecture, header.trained_context, header.layers) == ("llama", 8192, 6)


@pytest.mark.parametrize("words", range(5457, 5464))
def test_what_follows_a_long_vocabulary_is_read(tmp_path, words):
    keys = {"tokenizer.ggml.tokens": ["word"] * words, "llama.block_count": 7}
    path = write_gguf(tmp_path / "m.gguf", keys=keys)
    assert prepare(ModelConfig(source=str(path)), quantize=None).header.layers == 7


@pytest.mark.parametrize(
    ("arch", "own", "tensors", "task"),
    [
        ("llama", {}, None, "generate"),
        ("qwen3", {"pooling_type": 3}, None, "embed"),
        ("qwen3", {"pooling_type": 4}, None, "rerank"),
        ("nomic-bert", {}, None, "embed"),
        ("t5encoder", {"attention.causal": False}, None, "embed"),
        ("bert", {}, ["cls.weight", "cls.output.weight"], "rerank"),
        ("jina-bert-v2", {}, ["cls.weight"], "rerank"),
    ],
)
def test_task(tmp_path, arch, own, tensors, task):
    assert model(tmp_path, arch, own, tensors).header.task == task


@pytest.mark.parametrize(
    ("arch", "tensors", "kind"),
    [
        ("llama", None, "draft-simple"),
        ("qwen35", ["blk.0.attn_q.weight", "blk.5.nextn.eh_proj.weight"], "draft-simple"),
        ("qwen35", ["token_embd.weight", "blk.5.nextn.eh_proj.weight"], None),
        ("dflash", None, None),
        ("eagle3", None, "draft-eagle3"),
    ],
)
def test_a_draft_is_given_a_type_only_where_the_engine_cannot_tell(tmp_path, arch, tensors, kind):
    assert model(tmp_path, arch, tensors=tensors).header.draft_type == kind
