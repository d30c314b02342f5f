import pytest

from serve_app.cluster.deployments.engine_plan import check_fit
from serve_app.config.model import ModelConfig
from serve_app.errors import ModelError
from serve_app.store.fit import memory_needed, require_fit
from serve_app.store.prepare import prepare
from tests.support.gguf_files import write_gguf

SHAPE = {
    "block_count": 6,
    "context_length": 8192,
    "embedding_length": 512,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
}
LAYER = 2 * 2 * (64 + 64)  # bytes for one token in one layer


def model(tmp_path, arch="llama", own=None, tensors=None, **config):
    keys = {f"{arch}.{key}": value for key, value in {**SHAPE, **(own or {})}.items()}
    path = write_gguf(tmp_path / "m.gguf", arch=arch, keys=keys, tensors=tensors)
    return prepare(ModelConfig(source=str(path), **config), quantize=None)


def test_plain_facts(tmp_path):
    header = model(tmp_path).header
    assert (header.architecture, header.trained_context, header.layers) == ("llama", 8192, 6)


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
    ("arch", "own", "expected"),
    [
        ("llama", {}, 6 * 1000 * LAYER),
        ("qwen3", {"attention.key_length": 128, "attention.value_length": 128}, 12_000 * LAYER),
        ("lfm2", {"attention.head_count_kv": [0, 0, 2, 0, 0, 2]}, 2 * 1000 * LAYER),
        ("qwen3next", {"full_attention_interval": 3}, 2 * 1000 * LAYER),
        ("gemma3", {"attention.sliding_window": 100}, (1000 + 5 * 100) * LAYER),
        ("deepseek2", {"attention.key_length_mla": 32}, 3 * 1000 * LAYER),
        ("mamba", {"attention.head_count": 0, "attention.head_count_kv": 0}, 0),
        ("bert", {}, 0),
    ],
)
def test_kv_bytes(tmp_path, arch, own, expected):
    assert model(tmp_path, arch, own).header.kv_bytes(1000) == expected


def test_a_model_that_cannot_fit_gets_the_figures(tmp_path):
    small, sizes = model(tmp_path), {"tokens": 2**20, "prompt_cache": 2**29}
    needed = sum(memory_needed(small, **sizes).values())
    require_fit(small, **sizes, available=needed)
    figures = r"3\.6 GiB .*1,048,576 tokens 3\.0 GiB, prompt cache 512\.0 MiB.*1\.0 GiB is avail"
    with pytest.raises(ModelError, match=f"{figures}.*Lower `context`"):
        require_fit(small, **sizes, available=2**30)


@pytest.mark.parametrize("away", [{"gpus": 1}, {"nodes": 2, "trusted_network": True}])
def test_the_prompt_cache_must_fit_the_node_wherever_the_weights_are(tmp_path, away):
    config, small = {"source": "m.gguf", "context": 2**24} | away, model(tmp_path)
    check_fit(ModelConfig.parse(config), small)
    with pytest.raises(ModelError, match="Lower `prompt_cache`"):
        check_fit(ModelConfig.parse(config | {"prompt_cache": 2**50}), small)


def test_a_draft_model_has_a_cache_of_its_own(tmp_path):
    drafted = model(tmp_path, draft=str(tmp_path / "m.gguf"))
    assert memory_needed(drafted, 1000, 0)["KV cache for 1,000 tokens"] == 12_000 * LAYER
