"""What a model's header says about its task, its context and its layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from serve_app.config.model import Task
from serve_app.store.drafting import Drafting, drafting_of
from serve_app.store.gguf_file import GgufFile

_RANK_POOLING = 4


@dataclass(frozen=True)
class Header:
    architecture: str
    task: Task
    trained_context: int | None
    layers: int
    drafting: Drafting
    uncased_wordpiece: bool
    """True only for BERT files that Drover converted, whose tokenizers are always uncased."""
    file_type: object = None

    @property
    def quantisation(self) -> str:
        import gguf  # It brings numpy, which is slow to import.

        names = (kind.name for kind in gguf.LlamaFileType if kind == self.file_type)
        return next(names, "").partition("_")[2]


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
        drafting=drafting_of(architecture, own, shards),
        uncased_wordpiece=metadata.get("tokenizer.ggml.model") == "bert"
        and "drover.converter_version" in metadata,
        file_type=metadata.get("general.file_type"),
    )


def _task(pooling: int, tensors: set[str], encoder: bool) -> Task:
    # Older rerankers name no pooling, and are known only by their classifier.
    classifier = "cls.output.weight" in tensors or ("cls.weight" in tensors and not pooling)
    if pooling == _RANK_POOLING or classifier:
        return "rerank"
    return "embed" if pooling or encoder else "generate"


def _number(own: dict[str, Any], key: str) -> int:
    value = own.get(key)
    return max(int(value), 0) if isinstance(value, int) else 0
