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


FIRST, MTP = "blk.0.attn_q.weight", "blk.5.nextn.eh_proj.weight"


@pytest.mark.parametrize(
    ("arch", "tensors", "kind", "detectable"),
    [
        ("llama", None, "draft-simple", False),
        ("qwen35", [FIRST, MTP], "draft-mtp", True),
        ("qwen35", ["token_embd.weight", MTP], "draft-mtp", True),
        ("dflash", None, "draft-dflash", True),
        ("dflash", [FIRST, "markov_w1.weight"], "draft-dspark", True),
        ("eagle3", None, "draft-eagle3", False),
        ("gemma4-assistant", None, "draft-mtp", False),
        ("unheard-of", ["fc.weight"], None, False),
    ],
)
def test_a_drafts_type_and_whether_the_engine_can_tell(tmp_path, arch, tensors, kind, detectable):
    drafting = model(tmp_path, arch, tensors=tensors).header.drafting
    assert (drafting.spec_type, drafting.detectable) == (kind, detectable)


def test_a_smaller_model_with_mtp_layers_drafts_as_a_whole(tmp_path):
    small = model(tmp_path, "qwen35", tensors=[FIRST, MTP]).header.drafting
    large = model(tmp_path, "qwen35", {"embedding_length": 4096}).header.drafting
    assert small.for_model(small) == small
    assert (small.for_model(large).spec_type, small.for_model(large).head) == ("draft-simple", None)


@pytest.mark.parametrize(
    ("own", "kind"),
    [
        ({"block_count": 5}, "draft-mtp"),
        ({"nextn_predict_layers": 1}, "draft-mtp"),
        ({"block_count": 40}, "draft-simple"),
    ],
    ids=["without-them", "with-only-their-key", "deeper"],
)
def test_mtp_layers_suit_a_model_as_wide_only_if_it_is_as_deep(tmp_path, own, kind):
    draft = model(tmp_path, "qwen35", tensors=[FIRST, MTP]).header.drafting
    assert draft.for_model(model(tmp_path, "qwen35", own).header.drafting).spec_type == kind


@pytest.mark.parametrize(
    ("own", "cached"),
    [
        ({}, (128, 128)),
        ({"attention.head_count_kv": [0, 0, 0, 0, 0, 4]}, (256, 256)),
        ({"attention.key_length": 576, "attention.key_length_mla": 192}, (1152, 0)),
    ],
)
def test_what_mtp_layers_take(tmp_path, own, cached):
    drafting = model(tmp_path, "qwen35", own, [FIRST, MTP]).header.drafting
    assert drafting.head == (32 * 64 * 4, *cached)
