"""The BERT architecture: sentence embedders and cross-encoders."""

from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat

from serve_app.store.convert.documents import Record, required
from serve_app.store.convert.pooling import RANK, pooling_type
from serve_app.store.convert.recipe import Layers, Metadata, Recipe, Size, Tensor
from serve_app.store.convert.refusal import unsupported
from serve_app.store.convert.wordpiece import wordpiece_metadata


class _Config(Record):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    id2label: dict[str, str] | None = None
    num_labels: int = 2


def embedder_recipe(folder: Path) -> Recipe:
    config = required(_Config, folder, "config.json")
    return _recipe(folder, config, pooling_type(folder), head=[])


def reranker_recipe(folder: Path) -> Recipe:
    config = required(_Config, folder, "config.json")
    labels = len(config.id2label) if config.id2label else config.num_labels
    if labels != 1:
        raise unsupported(f"it is a classifier with {labels} labels, and a reranker has one score")
    width = config.hidden_size
    head = [
        *_affine("cls", "pooler.dense", (width, width), exact=True),
        *_affine("cls.output", "classifier", (1, width), exact=True),
    ]
    return _recipe(folder, config, RANK, head)


def _recipe(folder: Path, config: _Config, pooling: int, head: list[Tensor]) -> Recipe:
    if config.hidden_size % config.num_attention_heads:
        raise unsupported("hidden_size in config.json is not a multiple of num_attention_heads")
    metadata: Metadata = {
        "bert.context_length": config.max_position_embeddings,
        "bert.embedding_length": config.hidden_size,
        "bert.feed_forward_length": config.intermediate_size,
        "bert.block_count": config.num_hidden_layers,
        "bert.attention.head_count": config.num_attention_heads,
        "bert.attention.layer_norm_epsilon": config.layer_norm_eps,
        "bert.attention.causal": False,
        "bert.pooling_type": pooling,
        "tokenizer.ggml.token_type_count": config.type_vocab_size,
    }
    return Recipe(
        architecture="bert",
        metadata=metadata | wordpiece_metadata(folder, config.vocab_size),
        tensors=_encoder(config) + head,
        # Index buffers, and the heads that only pre-training uses.
        unused=r"embeddings\.(position|token_type)_ids|pooler\.dense\.\w+"
        r"|cls\.(predictions|seq_relationship)\..+",
        prefix="bert.",
    )


def _encoder(config: _Config) -> list[Tensor]:
    width, inner = config.hidden_size, config.intermediate_size
    tables = (
        ("token_embd", "word", config.vocab_size, False),
        ("position_embd", "position", config.max_position_embeddings, True),
        ("token_types", "token_type", config.type_vocab_size, True),
    )
    layer = (
        ("attn_q", "attention.self.query", (width, width)),
        ("attn_k", "attention.self.key", (width, width)),
        ("attn_v", "attention.self.value", (width, width)),
        ("attn_output", "attention.output.dense", (width, width)),
        ("attn_output_norm", "attention.output.LayerNorm", (width,)),
        ("ffn_up", "intermediate.dense", (inner, width)),
        ("ffn_down", "output.dense", (width, inner)),
        ("layer_output_norm", "output.LayerNorm", (width,)),
    )
    tensors = [
        Tensor(f"{name}.weight", f"embeddings.{kind}_embeddings.weight", (rows, width), exact=exact)
        for name, kind, rows, exact in tables
    ]
    tensors += _affine("token_embd_norm", "embeddings.LayerNorm", (width,))
    for n in range(config.num_hidden_layers):
        for name, source, shape in layer:
            tensors += _affine(f"blk.{n}.{name}", f"encoder.layer.{n}.{source}", shape)
    return tensors


def _affine(name: str, source: str, shape: tuple[int, ...], exact: bool = False) -> list[Tensor]:
    return [
        Tensor(f"{name}.weight", f"{source}.weight", shape, exact=exact),
        Tensor(f"{name}.bias", f"{source}.bias", shape[:1]),
    ]
