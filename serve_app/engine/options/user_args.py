"""`engine_args`: what may be passed, and how a given build spells it."""

import difflib
import re
from collections.abc import Iterable, Sequence

from serve_app.engine.build.binary import Binary
from serve_app.errors import ConfigError

Option = tuple[str, ...]
"""A flag and its values."""

_PRIVATE = "the engine listens on a private socket; set `http_options` for the public address"
_UNSAFE = "it would give the model or its clients a shell, files or network access on this node"
_REASONS = {
    "--host --port --reuse-port --api-prefix": _PRIVATE,
    "--ssl-key-file --ssl-cert-file": _PRIVATE,
    "-m --model -mu --model-url -dr --docker-repo -hf -hfr --hf-repo -hff --hf-file": (
        "set `source` instead"
    ),
    "--models-dir --models-preset --models-max --models-autoload": (
        "each application serves one model; set `source`, and add an application for another"
    ),
    "-hfv -hfrv --hf-repo-v -hffv --hf-file-v -mv --model-vocoder": "speech is not served",
    "-hft --hf-token": "set HF_TOKEN in the environment instead",
    "--api-key --api-key-file": "set DROVER_API_KEYS in the environment instead",
    "-a --alias": "set `aliases` instead",
    "-np --parallel": "set `slots` instead",
    "-c --ctx-size --kv-unified-per-slot": "set `context` instead, in tokens per request",
    "-cram --cache-ram": "set `prompt_cache` instead",
    "--slot-save-path": "set `kv_store` instead",
    "--sleep-idle-seconds": "set `sleep_after_s` instead",
    "--embedding --embeddings --rerank --reranking": "set `task` instead",
    "-mm --mmproj -mmu --mmproj-url": "set `mmproj` instead",
    "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf": (
        "set `draft` instead"
    ),
    "--lora": "set `lora` instead",
    "--chat-template --chat-template-file": "set `chat_template` instead",
    "--rpc": "Drover decides which machines an engine runs on",
    "--sse-ping-interval": "the ingress sends its own keep-alive comments",
    "--no-prefill-assistant": "a cut stream could not be continued on another replica",
    "-h --help --usage --version --license -cl --cache-list --completion-bash --list-devices": (
        "the engine would print and exit; `drover doctor` describes it"
    ),
    "--tools --tools-runtime -ag --agent --mcp-servers-config --mcp-servers-json": _UNSAFE,
    "--ui-mcp-proxy --webui-mcp-proxy --media-path --path --props": _UNSAFE,
}
_REFUSED = {flag: reason for flags, reason in _REASONS.items() for flag in flags.split()}
_PRESET = re.compile(r"--fim-.+|--(?!spec-default$).+-default")
_UNSAFE_FAMILY = re.compile(r"--(?!no-)(.+-)?(mcp|tools|agent)(-.+)?")
# Variables that are not named after their flag.
_VARIABLES = {
    "LLAMA_API_KEY": "--api-key",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_STATIC_PATH": "--path",
    "LLAMA_ARG_ENDPOINT_PROPS": "--props",
    "LLAMA_ARG_SPEC_DRAFT_HF_REPO": "--spec-draft-hf",
    "LLAMA_ARG_HFD_REPO": "--spec-draft-hf",
    "LLAMA_ARG_PREFILL_ASSISTANT": "--no-prefill-assistant",
}

_FLAG = re.compile(r"(--?[A-Za-z][\w.-]*)(?:[=\s]\s*(.*))?", re.DOTALL)
_LONG_DASH = re.compile(r"\s*-?[\u2010-\u2015\u2212]+-?\w")
_DIRECT_IO = {"-dio", "--direct-io"}
_OLD_LOADING = {"--mmap", "--no-mmap", "--mlock", "-ndio", "--no-direct-io", *_DIRECT_IO}
_LOAD_MODES = {
    "auto": (),
    "none": ("--no-mmap",),
    "mmap": ("--mmap",),
    "mlock": ("--no-mmap", "--mlock"),
    "mmap+mlock": ("--mmap", "--mlock"),
    "dio": ("--direct-io",),
}


def split_options(args: Iterable[str]) -> list[Option]:
    """Group words by flag, and undo `--flag=value`, `"--flag value"` and `--snake_case`."""
    found: list[Option] = []
    for word in args:
        if match := _FLAG.fullmatch(word.strip()):
            flag = match[1].replace("_", "-")
            found.append((flag,) if match[2] is None else (flag, match[2]))
        elif found:
            found[-1] += (word,)
        else:
            raise ConfigError("engine_args: the first word must be a flag, such as --threads")
    return found


def check_engine_args(args: Sequence[str]) -> None:
    """Refuse flags that Drover sets itself, and those that are unsafe to serve with."""
    if any("\0" in word for word in args):
        raise ConfigError("engine_args: an argument holds a NUL character; remove it")
    if any(map(_LONG_DASH.match, args)):
        raise ConfigError("engine_args: an argument starts with a long dash; retype it as - or --")
    for flag, *_ in split_options(args):
        if reason := refusal(flag):
            raise ConfigError(f"engine_args: {flag} is not allowed: {reason}")


def refused_variable(name: str) -> bool:
    """Whether llama-server would read this variable as a flag that `engine_args` may not hold."""
    if name in _VARIABLES:
        return True
    flag = "--" + name.removeprefix("LLAMA_ARG_").lower().replace("_", "-")
    return name.startswith("LLAMA_ARG_") and refusal(flag) is not None


def user_options(binary: Binary, args: Sequence[str]) -> list[Option]:
    """Checked `engine_args`, in the spelling of this build."""
    check_engine_args(args)
    options = _translate_flash_attn(binary, _translate_load_mode(binary, split_options(args)))
    for flag, *_ in options:
        if flag not in binary.flags:
            allowed = [known for known in sorted(binary.flags) if not refusal(known)]
            close = difflib.get_close_matches(flag, allowed, n=1)
            advice = f"did you mean {close[0]}?" if close else "see `llama-server --help`"
            raise ConfigError(f"engine_args: llama-server {binary.build} has no {flag}; {advice}")
    return options


def refusal(flag: str) -> str | None:
    if flag in _REFUSED:
        return _REFUSED[flag]
    if _PRESET.fullmatch(flag):
        return "it downloads a model of its own; set `source` instead"
    return _UNSAFE if _UNSAFE_FAMILY.fullmatch(flag) else None


def _translate_load_mode(binary: Binary, options: list[Option]) -> list[Option]:
    """Newer builds have one --load-mode where older ones have several switches."""
    kept: list[Option] = []
    asked: set[str] = set()
    for option in options:
        flag = option[0]
        if flag in binary.flags:
            kept.append(option)
        elif flag in _OLD_LOADING and "--load-mode" in binary.flags:
            asked.add(flag)
        elif flag in ("-lm", "--load-mode") and "--no-mmap" in binary.flags:
            if len(option) != 2 or option[1] not in _LOAD_MODES:
                raise ConfigError(f"engine_args: {flag} takes one of {', '.join(_LOAD_MODES)}")
            switches = _LOAD_MODES[option[1]]
            # Mapping is the default, and the oldest builds have no switch for it.
            kept += [(s,) for s in switches if s != "--mmap" or s in binary.flags]
        else:
            kept.append(option)
    if asked & _DIRECT_IO:
        kept.append(("--load-mode", "dio"))
    elif "--no-mmap" in asked:
        kept.append(("--load-mode", "mlock" if "--mlock" in asked else "none"))
    elif asked & {"--mmap", "--mlock"}:
        kept.append(("--load-mode", "mmap+mlock" if "--mlock" in asked else "mmap"))
    return kept


def _translate_flash_attn(binary: Binary, options: list[Option]) -> list[Option]:
    """Older builds have --flash-attn as a bare switch, where newer ones take on, off or auto."""
    takes_value = re.search(r"--flash-attn \S", binary.help) is not None
    kept: list[Option] = []
    for option in options:
        if option[0] not in ("-fa", "--flash-attn"):
            kept.append(option)
        elif takes_value:
            kept.append(option if len(option) > 1 else (option[0], "on"))
        elif option[1:] in ((), ("on",), ("1",), ("true",), ("enabled",)):
            kept.append(option[:1])
    return kept
