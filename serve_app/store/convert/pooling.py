"""How a sentence-transformers model makes one vector of its tokens' vectors."""

import re
from pathlib import Path

from serve_app.store.convert.errors import quoted, unsupported
from serve_app.store.convert.json_files import JsonFields, document, optional, parsed

# GGUF's pooling types.
MEAN, CLS, RANK = 1, 2, 4

POOLING_FOLDER = r"\w*Pooling"
_MODES = {"mean": MEAN, "mean_tokens": MEAN, "cls": CLS, "cls_token": CLS}


class _Module(JsonFields):
    type: str
    path: str = ""


class _Pipeline(JsonFields):
    modules: list[_Module]


class _Prompts(JsonFields):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None


def pooling_type(folder: Path) -> int:
    if not (folder / "modules.json").exists():
        raise unsupported("it has no modules.json to say how its token vectors are pooled")
    content = {"modules": document(folder, "modules.json")}
    modules = parsed(_Pipeline, content, "modules.json").modules
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise unsupported(f"its modules are {quoted(kinds)}; only Normalize may follow Pooling")
    if modules[0].path or not re.fullmatch(POOLING_FOLDER, modules[1].path):
        raise unsupported("modules.json does not keep its modules in the usual folders")

    settings = optional(_Prompts, folder, "config_sentence_transformers.json")
    if prompt := (settings.prompts or {}).get(settings.default_prompt_name or ""):
        raise unsupported(f"it puts {quoted(prompt)} before every text, which llama.cpp would not")

    modes = _modes(document(folder, f"{modules[1].path}/config.json"))
    if len(modes) != 1 or modes[0] not in _MODES:
        raise unsupported(f"its pooling is {quoted(modes)}, not mean or cls")
    return _MODES[modes[0]]


def _modes(settings: object) -> list[str]:
    match settings:
        case {"pooling_mode": str(mode)}:
            return [mode]
        case {"pooling_mode": [*modes]}:
            return list(map(str, modes))
        case dict():
            flags = [key for key, on in settings.items() if on and key.startswith("pooling_mode_")]
            return [flag.removeprefix("pooling_mode_") for flag in flags]
    return []
