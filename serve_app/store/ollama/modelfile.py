"""The settings that Ollama keeps beside a model's weights. None is applied, so users are told."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from serve_app.config.model import ModelConfig
from serve_app.errors import ConfigError
from serve_app.store.gguf_file import GgufFile

_FLAGS = {
    "temperature": "--temp",
    "top_k": "--top-k",
    "top_p": "--top-p",
    "min_p": "--min-p",
    "typical_p": "--typical",
    "repeat_last_n": "--repeat-last-n",
    "repeat_penalty": "--repeat-penalty",
    "presence_penalty": "--presence-penalty",
    "frequency_penalty": "--frequency-penalty",
    "seed": "--seed",
}
_BUILT_IN = {"<|start_header_id|>": "llama3", "<start_of_turn>": "gemma", "<<SYS>>": "llama2-sys"}
_BARE = re.compile(r"\s*+(\{\{-?\s*\.Prompt\s*-?\}\})?\s*")
_ACTION = re.compile(r"\{\{.*?(?:\}\}|\Z)", re.DOTALL)
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class Modelfile:
    template: str
    """In Go's template language, which llama.cpp does not read."""
    renderer: str
    """Names code in Ollama that writes the prompt, in place of a template."""
    has_system: bool
    has_messages: bool
    parameters: dict[str, Any]


def modelfile_notes(modelfile: Modelfile, weights: GgufFile, config: ModelConfig) -> list[str]:
    """How replies will differ from Ollama's. Raises if they would be plainly wrong."""
    return [
        *_template_notes(modelfile, weights, config),
        *_setting_notes(modelfile, config),
        *_tokenizer_notes(weights, config),
    ]


def _template_notes(modelfile: Modelfile, weights: GgufFile, config: ModelConfig) -> Iterator[str]:
    go, jinja = modelfile.template, str(weights.metadata.get("tokenizer.chat_template", ""))
    if config.chat_template:
        return
    # Base models have a template that passes the prompt on, or one that fills in code.
    for_chat = not _BARE.fullmatch(go) and (".Suffix" not in go or ".Messages" in go)
    if jinja:
        markers = set(_MARKER.findall(_ACTION.sub("", go)))
        if for_chat and markers.isdisjoint(_MARKER.findall(jinja)):
            yield (
                "its Ollama TEMPLATE is not used, and looks unlike the file's own chat template, "
                "which is; to keep it, rewrite it in Jinja as `chat_template`"
            )
    elif "<|im_start|>" in go or not (for_chat or modelfile.renderer):
        yield "its file has no chat template, so chats use plain ChatML; or set `chat_template`"
    else:
        name = next((name for marker, name in _BUILT_IN.items() if marker in go), None)
        raise ConfigError(
            f"{config.source} has its chat format only in a form that Ollama alone reads, so its "
            "replies would be wrong. In a config, set `chat_template` to the model's Jinja "
            f"template or to a name built into llama.cpp{f', probably {name}' if name else ''}"
        )


def _setting_notes(modelfile: Modelfile, config: ModelConfig) -> Iterator[str]:
    """A note on each setting that shapes replies, unless the config has its own."""
    if modelfile.has_system:
        yield "its Ollama SYSTEM prompt is not used; clients must send it as a system message"
    if modelfile.has_messages:
        yield "its Ollama MESSAGE history is not used; clients must send those messages"
    if keys := list(_missing_keys(modelfile.parameters, config)):
        yield f"its Ollama parameters are not used; to keep them, set {' and '.join(keys)}"
    stops = modelfile.parameters.get("stop")
    stops = stops if isinstance(stops, list) else []
    # A marker such as <|im_end|> ends a turn, at which the engine stops by itself.
    if own := [stop for stop in stops if not _MARKER.fullmatch(str(stop).strip())]:
        yield f"its Ollama stop strings are not used; clients must send `stop`: {json.dumps(own)}"


def _tokenizer_notes(weights: GgufFile, config: ModelConfig) -> Iterator[str]:
    keys, key = weights.metadata, "tokenizer.ggml.pre"
    overridden = any(key in word for word in config.engine_args)
    if keys.get("tokenizer.ggml.model") == "gpt2" and not keys.get(key) and not overridden:
        yield (
            "its file names no pre-tokenizer, so llama.cpp may split text wrongly; use a newer "
            f"GGUF or, for Llama 3, set `engine_args: --override-kv {key}=str:llama-bpe`"
        )


def _missing_keys(parameters: dict[str, Any], config: ModelConfig) -> Iterator[str]:
    given = {word.replace("_", "-") for word in re.split(r"[\s=]", " ".join(config.engine_args))}
    flags = [
        f"{flag} {parameters[name]}"
        for name, flag in _FLAGS.items()
        if name in parameters and given.isdisjoint((flag, f"--{name.replace('_', '-')}"))
    ]
    if flags:
        yield f"`engine_args: {' '.join(flags)}`"
    if "num_ctx" in parameters and config.context is None and config.total_context is None:
        yield f"`context: {parameters['num_ctx']}`"
    limit = parameters.get("num_predict")
    if isinstance(limit, int) and limit > 0 and config.default_max_tokens is None:
        yield f"`default_max_tokens: {limit}`"
