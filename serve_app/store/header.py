"""What a model's header says about its task, its context and its memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from serve_app.config.model import Task
from serve_app.store.gguf_file import GgufFile

_RANK_POOLING = 4
# Where a file does not say, llama.cpp knows that every nth layer attends to the whole context.
_FULL_LAYER_EVERY = {
    "gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "exaone4": 4, "olmo2": 4,
}  # fmt: skip


class CacheLayer(NamedTuple):
    bytes_per_token: int
    window: int | None


@dataclass(frozen=True)
class Header:
    architecture: str
    task: Task
    trained_context: int | None
    layers: int
    cache: tuple[CacheLayer, ...]
    uncased_wordpiece: bool
    """True only for BERT files that Drover converted, whose tokenizers are always uncased."""

    def kv_bytes(self, tokens: int) -> int:
        """The size of an f16 KV cache. For a sliding window or recurrent state, a lower bound."""
        return sum(size * min(tokens, window or tokens) for size, window in self.cache)


def header_of(shards: Sequence[GgufFile]) -> Header:
    metadata = shards[0].metadata
    architecture = str(metadata.get("general.architecture", "unknown"))
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    encoder = own.get("attention.causal") is False or "bert" in architecture
    tensors = {tensor.name for shard in shards for tensor in shard.tensors}
    return Header(
        architecture=architecture,
        task=_task(_number(own, "pooling_type"), tensors, encoder),
        trained_context=_number(own, "context_length") or None,
        layers=_number(own, "block_count"),
        cache=() if encoder else _cache(architecture, own),
        uncased_wordpiece=metadata.get("tokenizer.ggml.model") == "bert"
        and "drover.converter_version" in metadata,
    )


def _task(pooling: int, tensors: set[str], encoder: bool) -> Task:
    # Older rerankers name no pooling, and are known only by their classifier.
    classifier = "cls.output.weight" in tensors or ("cls.weight" in tensors and not pooling)
    if pooling == _RANK_POOLING or classifier:
        return "rerank"
    return "embed" if pooling or encoder else "generate"


def _cache(architecture: str, own: dict[str, Any]) -> tuple[CacheLayer, ...]:
    count = _number(own, "block_count") - _number(own, "attention.shared_kv_layers")
    every = _number(own, "full_attention_interval") or 1  # the layers between are recurrent
    layers = range(every - 1, min(count, 4096), every)
    return tuple(_cache_layer(architecture, own, layer) for layer in layers)


def _cache_layer(architecture: str, own: dict[str, Any], layer: int) -> CacheLayer:
    window = _window(architecture, own, layer)
    heads = _number(own, "attention.head_count", layer)
    width = _number(own, "embedding_length") // heads if heads else 0
    key, value = (
        (_number(own, f"attention.{name}_swa") if window else 0)
        or _number(own, f"attention.{name}")
        or width
        for name in ("key_length", "value_length")
    )
    if "attention.key_length_mla" in own:
        value = 0  # latent attention derives the values from the keys
    if "attention.head_count_kv" in own:
        heads = _number(own, "attention.head_count_kv", layer)
    return CacheLayer(2 * heads * (key + value), window)


def _window(architecture: str, own: dict[str, Any], layer: int) -> int | None:
    pattern = own.get("attention.sliding_window_pattern", _FULL_LAYER_EVERY.get(architecture))
    if isinstance(pattern, int):
        slides = pattern == 0 or (layer + 1) % pattern != 0
    else:
        slides = bool(_number(own, "attention.sliding_window_pattern", layer))
    return (_number(own, "attention.sliding_window") or None) if slides else None


def _number(own: dict[str, Any], key: str, layer: int = 0) -> int:
    """A whole number, or 0. Some models give one for each layer."""
    value = own.get(key)
    if isinstance(value, tuple):
        value = value[layer] if layer < len(value) else 0
    return max(int(value), 0) if isinstance(value, int) else 0
