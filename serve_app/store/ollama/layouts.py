"""Recognises GGUF files that only Ollama reads correctly.

Ollama converts some models with code of its own. llama.cpp refuses most of those files with a
message that names no cause, and runs a few with wrong settings.
"""

from serve_app.store.gguf_file import GgufFile

_ARCHITECTURES = {
    *("gptoss", "mllama", "qwen25vl", "olmo3", "glm4moelite", "glmocr", "deepseekocr"),
    "nemotron_h_omni",
}
_EMBEDDED = ("v.", "mm.", "a.", "s.", "mtp.", "model.vision_tower.")
# llama.cpp ignores these, and uses a default in their place.
_KEYS = (
    *("gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base"),
    *("mistral3.rope.scaling.beta_fast", "mistral3.rope.scaling_beta"),
    *("qwen35.ssm.v_head_reordered", "qwen35moe.ssm.v_head_reordered"),
    *("qwen35.rope.mrope_interleaved", "qwen35moe.rope.mrope_interleaved"),
    "laguna.rope.swa.freq_base",
)
_TENSORS = {"gemma3": "dense.0.weight", "qwen3next": "blk.0.ssm_dt", "lfm2": "output_norm.weight"}


def ollama_only(file: GgufFile) -> str | None:
    """What keeps llama.cpp from running these weights correctly, if anything is known to."""
    keys, names = file.metadata, [tensor.name for tensor in file.tensors]
    architecture = str(keys.get("general.architecture"))
    if architecture in _ARCHITECTURES:
        return f"llama.cpp has no architecture called {architecture}"
    if name := next((name for name in names if name.startswith(_EMBEDDED)), None):
        return f"it holds vision, audio or draft tensors such as {name} among the weights"
    if key := next((key for key in _KEYS if key in keys), None):
        return f"llama.cpp would ignore its setting {key}"
    if (name := _TENSORS.get(architecture)) in names:
        return f"llama.cpp has no tensor called {name} in a {architecture} model"
    if architecture == "gemma4" and keys.get("tokenizer.ggml.model") == "llama":
        return "llama.cpp would use the wrong tokenizer"
    return None
