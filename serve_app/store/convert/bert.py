"""The BERT architecture: sentence embedders and cross-encoders."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat

from serve_app.store.convert.errors import unsupported
from serve_app.store.convert.json_files import JsonFields, required
from serve_app.store.convert.pooling import RANK, pooling_type
from serve_app.store.convert.spec import Dimension, GgufSpec, Layers, Metadata, TensorSpec
from serve_app.store.convert.wordpiece import pair_separator, wordpiece_metadata

_EMBEDDING_NORM = "embeddings.LayerNorm"


class _BertConfig(JsonFields):
    vocab_size: Dimension
    hidden_size: Dimension
    intermediate_size: Dimension
    num_hidden_layers: Layers
    num_attention_heads: Dimension
    max_position_embeddings: Dimension = 512
    type_vocab_size: Dimension = 2
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    id2label: dict[str, str] | None = None
    num_labels: int = 2


def embedder_spec(folder: Path) -> GgufSpec:
    config = required(_BertConfig, folder, "config.json")
    return _spec(folder, config, pooling_type(folder))


def reranker_spec(folder: Path) -> GgufSpec:
    config = required(_BertConfig, folder, "config.json")
    labels = len(config.id2label) if config.id2label else config.num_labels
    if labels != 1:
        raise unsupported(f"it is a classifier with {labels} labels, and a reranker has one score")
    width = config.hidden_size
    head = [
        *_affine("cls", "pooler.dense", (width, width), exact=True),
        *_affine("cls.output", "classifier", (1, width), exact=True),
    ]
    spec = _spec(folder, config, RANK)
    separator = pair_separator(folder)
    if separator is None:
        return replace(spec, tensors=spec.tensors + head)
    if config.type_vocab_size < 2:
        raise unsupported("its tokenizer gives two token types, but config.json has only one")
    return replace(
        spec,
        metadata=spec.metadata | {"bert.block_count": config.num_hidden_layers + 1},
        tensors=_tables(config) + _segment_layer(config) + _layers(config, first=1) + head,
        separator=separator,
    )


def bert_tensors(folder: Path) -> list[TensorSpec]:
    """The tables and layers, without what a reranker adds."""
    config = required(_BertConfig, folder, "config.json")
    return _tables(config) + _layers(config, first=0)


def _spec(folder: Path, config: _BertConfig, pooling: int) -> GgufSpec:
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
    norm = _affine("token_embd_norm", _EMBEDDING_NORM, (config.hidden_size,))
    return GgufSpec(
        architecture="bert",
        metadata=metadata | wordpiece_metadata(folder, config.vocab_size),
        tensors=_tables(config) + norm + _layers(config, first=0),
        # Index buffers, and the heads that only pre-training uses.
        unused=r"embeddings\.(position|token_type)_ids|pooler\.dense\.\w+"
        r"|cls\.(predictions|seq_relationship)\..+",
        prefix="bert.",
    )


def _tables(config: _BertConfig) -> list[TensorSpec]:
    width = config.hidden_size
    return [
        TensorSpec(
            f"{name}.weight", f"embeddings.{kind}_embeddings.weight", (rows, width), exact=exact
        )
        for name, kind, rows, exact in (
            ("token_embd", "word", config.vocab_size, False),
            ("position_embd", "position", config.max_position_embeddings, True),
            ("token_types", "token_type", config.type_vocab_size, True),
        )
    ]


def _layers(config: _BertConfig, first: int) -> list[TensorSpec]:
    return [
        tensor
        for n in range(config.num_hidden_layers)
        for tensor in _layer(config, f"blk.{first + n}", f"encoder.layer.{n}")
    ]


def _layer(config: _BertConfig, block: str, layer: str) -> list[TensorSpec]:
    width, inner = config.hidden_size, config.intermediate_size
    return [
        tensor
        for name, source, shape in (
            ("attn_q", "attention.self.query", (width, width)),
            ("attn_k", "attention.self.key", (width, width)),
            ("attn_v", "attention.self.value", (width, width)),
            ("attn_output", "attention.output.dense", (width, width)),
            ("attn_output_norm", "attention.output.LayerNorm", (width,)),
            ("ffn_up", "intermediate.dense", (inner, width)),
            ("ffn_down", "output.dense", (width, inner)),
            ("layer_output_norm", "output.LayerNorm", (width,)),
        )
        for tensor in _affine(f"{block}.{name}", f"{layer}.{source}", shape)
    ]


def _segment_layer(config: _BertConfig) -> list[TensorSpec]:
    """The layer that segments.py computes. The model's embedding norm moves to its end."""
    vector = (config.hidden_size,)
    last = _affine("blk.0.layer_output_norm", _EMBEDDING_NORM, vector)
    computed = _affine("token_embd_norm", "", vector) + _layer(config, "blk.0", "")[: -len(last)]
    # Queries and keys hold positions, which BF16 would round.
    exact = ("blk.0.attn_q.weight", "blk.0.attn_k.weight")
    return [replace(t, source="", exact=t.name in exact) for t in computed] + last


def _affine(
    name: str, source: str, shape: tuple[int, ...], exact: bool = False
) -> list[TensorSpec]:
    return [
        TensorSpec(f"{name}.weight", f"{source}.weight", shape, exact=exact),
        TensorSpec(f"{name}.bias", f"{source}.bias", shape[:1]),
    ]
