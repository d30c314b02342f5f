"""What a file's header says about its use in speculative decoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from serve_app.store.gguf_file import GgufFile

_SIMPLE, _MTP = "draft-simple", "draft-mtp"


@dataclass(frozen=True)
class Drafting:
    spec_type: str | None
    """Its `--spec-type` as a draft. None for a head of an unknown kind."""
    detectable: bool
    """Whether the engine finds that type by itself. It knows MTP layers, DFlash and DSpark."""
    head: tuple[int, int, int] | None
    """The bytes of its drafting layers, and the keys and values that they cache for a token."""
    whole: bool
    """Whether it is a model that can run by itself."""
    body: tuple[int, int]
    """The width and the number of the layers before any MTP layers."""

    def for_model(self, model: "Drafting") -> "Drafting":
        """A model's MTP layers can't read another model's state, so it drafts as a whole."""
        if self.head and self.whole and self.body != model.body:
            return replace(self, spec_type=_SIMPLE, detectable=False, head=None)
        return self


def drafting_of(architecture: str, own: Mapping[str, Any], shards: Sequence[GgufFile]) -> Drafting:
    """`own` is the metadata under the architecture's name."""
    sizes = {tensor.name: tensor.size for shard in shards for tensor in shard.tensors}
    layers, width = _largest(own, "block_count"), _largest(own, "embedding_length")
    whole = any(name.startswith("blk.0.") for name in sizes)
    # The engine looks only in the first shard.
    first = {tensor.name for tensor in shards[0].tensors}
    mtp, markov = f"blk.{layers - 1}.nextn.eh_proj.weight", "markov_w1.weight"
    mtp_layers = _largest(own, "nextn_predict_layers") or int(mtp in sizes)
    body = width, layers - mtp_layers

    def head(count: int) -> tuple[int, int, int]:
        starts = tuple(f"blk.{n}." for n in range(max(0, layers - count), layers))
        weights = sum(size for name, size in sizes.items() if name.startswith(starts))
        keys, values = _cached(own, width)
        return weights, keys * len(starts), values * len(starts)

    if architecture == "dflash":
        kind = "draft-dspark" if markov in sizes else "draft-dflash"
        return Drafting(kind, (markov in sizes) == (markov in first), head(layers), False, body)
    if mtp in sizes:
        return Drafting(_MTP, mtp in first, head(mtp_layers), whole, body)
    if architecture == "eagle3":
        return Drafting("draft-eagle3", False, head(layers), False, body)
    if architecture.endswith("assistant"):  # Gemma's MTP head, which reads its model's cache.
        return Drafting(_MTP, False, head(0), False, body)
    return Drafting(_SIMPLE if whole else None, False, None, whole, body)


def _cached(own: Mapping[str, Any], width: int) -> tuple[int, int]:
    """The keys and values of one token in one layer."""
    heads = _largest(own, "attention.head_count") or 1
    kv_heads = _largest(own, "attention.head_count_kv") or heads
    keys = _largest(own, "attention.key_length") or width // heads
    values = _largest(own, "attention.value_length") or width // heads
    # Latent attention keeps its values inside its keys.
    return kv_heads * keys, 0 if "attention.key_length_mla" in own else kv_heads * values


def _largest(own: Mapping[str, Any], key: str) -> int:
    """Some keys have a value for each layer."""
    value = own.get(key)
    values = value if isinstance(value, tuple) else (value,)
    return max([0, *(item for item in values if isinstance(item, int))])
