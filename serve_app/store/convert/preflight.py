"""Decides whether a checkpoint converts and which files that needs, without importing numpy."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from serve_app.store.convert.bert import bert_tensors, embedder_spec, reranker_spec
from serve_app.store.convert.errors import damaged, quoted, quoted_names, unsupported
from serve_app.store.convert.json_files import JsonFields, required
from serve_app.store.convert.llama import llama_spec, llama_tensors
from serve_app.store.convert.pooling import POOLING_FOLDER
from serve_app.store.convert.spec import GgufSpec, TensorSpec

# Raise it whenever the same checkpoint would give a different GGUF.
CONVERTER_VERSION = 2

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_METADATA = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template"
    r"|modules|config_sentence_transformers|adapter_config|model\.safetensors\.index)\.json"
    rf"|(chat_template|additional_chat_templates/\w+)\.jinja|{POOLING_FOLDER}/config\.json"
)
_SPEC_BUILDERS = {
    ("llama", "LlamaForCausalLM"): llama_spec,
    ("bert", "BertModel"): embedder_spec,
    ("bert", "BertForMaskedLM"): embedder_spec,
    ("bert", "BertForPreTraining"): embedder_spec,
    ("bert", "BertForSequenceClassification"): reranker_spec,
}


class _Identity(JsonFields):
    model_type: str = ""
    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None
    quantization: dict[str, Any] | None = None
    auto_map: dict[str, Any] | None = None


class _Index(JsonFields):
    weight_map: dict[str, str]


def metadata_files(listing: Sequence[str]) -> list[str]:
    """The small files of a repository that `spec_for` and `weight_files` read."""
    return sorted(name for name in listing if _METADATA.fullmatch(name))


def weight_files(folder: Path, listing: Sequence[str]) -> list[str]:
    """The safetensors files that hold the model, out of all that the repository has."""
    if _WEIGHTS in listing:
        return [_WEIGHTS]
    if _INDEX not in listing:
        raise unsupported(f"it has neither {_WEIGHTS} nor {_INDEX}")
    shards = set(required(_Index, folder, _INDEX).weight_map.values())
    if not shards:
        raise damaged(_INDEX, "names no weights")
    if odd := [name for name in shards if not re.fullmatch(r"[\w.-]+\.safetensors", name)]:
        raise unsupported(f"{_INDEX} names {quoted_names(odd)}, not safetensors files beside it")
    if missing := shards - set(listing):
        raise damaged(quoted_names(missing), f"is named in {_INDEX} but is missing")
    return sorted(shards)


def spec_for(folder: Path) -> GgufSpec:
    """Raises a ModelError unless the small files describe a model that converts faithfully."""
    return _spec_builder(folder)(folder)


def main_tensors(folder: Path) -> list[TensorSpec]:
    """Enough of the tensors to estimate a conversion's size, from config.json alone."""
    return (llama_tensors if _spec_builder(folder) is llama_spec else bert_tensors)(folder)


def _spec_builder(folder: Path) -> Callable[[Path], GgufSpec]:
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise unsupported("it is a LoRA adapter, not a whole model")
    identity = required(_Identity, folder, "config.json")
    architecture = ", ".join(identity.architectures or [])
    spec = _SPEC_BUILDERS.get((identity.model_type, architecture))
    if spec is None:
        raise unsupported(
            f"its architecture is {quoted(architecture)} "
            f"(model_type {quoted(identity.model_type)}), and Drover converts only Llama chat or "
            "text models and BERT embedders or rerankers"
        )
    if quantization := identity.quantization_config or identity.quantization:
        method = quoted(quantization.get("quant_method", quantization))
        raise unsupported(f"its weights are already quantised, with {method}")
    if any(key.startswith("AutoModel") for key in identity.auto_map or {}):
        raise unsupported("it runs on its own code (auto_map in config.json)")
    return spec
