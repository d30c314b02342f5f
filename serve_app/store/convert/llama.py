"""The Llama architecture."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat

from serve_app.store.convert.bpe import bpe_metadata
from serve_app.store.convert.errors import quoted, unsupported
from serve_app.store.convert.json_files import JsonFields, parsed, required
from serve_app.store.convert.spec import Dimension, GgufSpec, Layers, Metadata, TensorSpec

_EMBEDDINGS, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


class _Rope(JsonFields):
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: Literal[1] | None = None


class _LlamaConfig(_Rope):
    """The defaults are those of transformers, which leaves some out when it saves."""

    vocab_size: Dimension
    hidden_size: Dimension
    intermediate_size: Dimension
    num_hidden_layers: Layers
    num_attention_heads: Dimension
    num_key_value_heads: Dimension | None = None
    head_dim: Dimension | None = None
    max_position_embeddings: Dimension = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_interleaved: Literal[False] | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: Literal[False] | None = None
    mlp_bias: Literal[False] | None = None

    @property
    def head(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


def llama_spec(folder: Path) -> GgufSpec:
    config = required(_LlamaConfig, folder, "config.json")
    if config.num_attention_heads % config.kv_heads or config.head % 2 or not config.head:
        raise unsupported(
            f"config.json gives {config.num_attention_heads} attention heads of size "
            f"{config.head} over {config.kv_heads} key-value heads, which do not fit together"
        )
    metadata: Metadata = {
        "llama.vocab_size": config.vocab_size,
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.block_count": config.num_hidden_layers,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.kv_heads,
        "llama.attention.key_length": config.head,
        "llama.attention.value_length": config.head,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "llama.rope.dimension_count": config.head,
        "llama.rope.freq_base": _rope_base(config),
    }
    return GgufSpec(
        architecture="llama",
        metadata=metadata | bpe_metadata(folder, config.vocab_size),
        tensors=_tensors(config),
        unused=r".*\.rotary_emb\.inv_freq",
        tied={_OUTPUT: _EMBEDDINGS} if config.tie_word_embeddings else {},
    )


def llama_tensors(folder: Path) -> list[TensorSpec]:
    return _tensors(required(_LlamaConfig, folder, "config.json"))


def _rope_base(config: _LlamaConfig) -> float:
    base = config.rope_theta or 10_000.0
    for settings in filter(None, (config.rope_scaling, config.rope_parameters)):
        kind = settings.get("rope_type", settings.get("type", "default"))
        known = {"rope_type", "type", *_Rope.model_fields}
        if kind != "default" or settings.keys() - known:
            raise unsupported(f"it uses rope scaling, {quoted(settings)}")
        base = parsed(_Rope, settings, "config.json").rope_theta or base
    return base


def _tensors(config: _LlamaConfig) -> list[TensorSpec]:
    width, inner, head = config.hidden_size, config.intermediate_size, config.head
    queries, keys = config.num_attention_heads * head, config.kv_heads * head
    layer = (
        ("attn_norm", "input_layernorm", (width,), 0),
        ("attn_q", "self_attn.q_proj", (queries, width), head),
        ("attn_k", "self_attn.k_proj", (keys, width), head),
        ("attn_v", "self_attn.v_proj", (keys, width), 0),
        ("attn_output", "self_attn.o_proj", (width, queries), 0),
        ("ffn_norm", "post_attention_layernorm", (width,), 0),
        ("ffn_gate", "mlp.gate_proj", (inner, width), 0),
        ("ffn_up", "mlp.up_proj", (inner, width), 0),
        ("ffn_down", "mlp.down_proj", (width, inner), 0),
    )
    table = (config.vocab_size, width)
    tensors = [TensorSpec("token_embd.weight", _EMBEDDINGS, table)]
    tensors += [
        TensorSpec(f"blk.{n}.{name}.weight", f"model.layers.{n}.{source}.weight", shape, rotary)
        for n in range(config.num_hidden_layers)
        for name, source, shape, rotary in layer
    ]
    tensors.append(TensorSpec("output_norm.weight", "model.norm.weight", (width,)))
    # With no output tensor, llama.cpp uses the embedding table.
    if not config.tie_word_embeddings:
        tensors.append(TensorSpec("output.weight", _OUTPUT, table))
    return tensors
