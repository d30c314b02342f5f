"""Whether a checkpoint converts, and which of its files that takes. Imports nothing heavy."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from serve_app.store.convert.bert import embedder_recipe, reranker_recipe
from serve_app.store.convert.documents import Record, required
from serve_app.store.convert.llama import llama_recipe
from serve_app.store.convert.pooling import POOLING_FOLDER
from serve_app.store.convert.recipe import Recipe
from serve_app.store.convert.refusal import damaged, shown, some, unsupported

# Raise it whenever the same checkpoint would give a different GGUF.
CONVERTER_VERSION = 2

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_METADATA = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template"
    r"|modules|config_sentence_transformers|adapter_config|model\.safetensors\.index)\.json"
    rf"|(chat_template|additional_chat_templates/\w+)\.jinja|{POOLING_FOLDER}/config\.json"
)
_RECIPES = {
    ("llama", "LlamaForCausalLM"): llama_recipe,
    ("bert", "BertModel"): embedder_recipe,
    ("bert", "BertForMaskedLM"): embedder_recipe,
    ("bert", "BertForPreTraining"): embedder_recipe,
    ("bert", "BertForSequenceClassification"): reranker_recipe,
}


class _Identity(Record):
    model_type: str = ""
    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None
    quantization: dict[str, Any] | None = None
    auto_map: dict[str, Any] | None = None


class _Index(Record):
    weight_map: dict[str, str]


def metadata_files(listing: Sequence[str]) -> list[str]:
    """The small files of a repository that `check_supported` and `weight_files` read."""
    return sorted(name for name in listing if _METADATA.fullmatch(name))


def check_supported(folder: Path) -> None:
    """Raises a ModelError unless the small files describe a model that converts faithfully."""
    recipe_for(folder)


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
        raise unsupported(f"{_INDEX} names {some(odd)}, not safetensors files beside it")
    if missing := shards - set(listing):
        raise damaged(some(missing), f"is named in {_INDEX} but is missing")
    return sorted(shards)


def recipe_for(folder: Path) -> Recipe:
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise unsupported("it is a LoRA adapter, not a whole model")
    identity = required(_Identity, folder, "config.json")
    architecture = ", ".join(identity.architectures or [])
    recipe = _RECIPES.get((identity.model_type, architecture))
    if recipe is None:
        raise unsupported(
            f"its architecture is {shown(architecture)} (model_type {shown(identity.model_type)}), "
            "and Drover converts only Llama chat or text models and BERT embedders or rerankers"
        )
    if quantization := identity.quantization_config or identity.quantization:
        method = shown(quantization.get("quant_method", quantization))
        raise unsupported(f"its weights are already quantised, with {method}")
    if any(key.startswith("AutoModel") for key in identity.auto_map or {}):
        raise unsupported("it runs on its own code (auto_map in config.json)")
    return recipe(folder)
