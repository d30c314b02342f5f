"""The model application's `args`, from the variables and the command line."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from serve_app.compat.environment.command_line import NAME, CommandLine
from serve_app.compat.environment.machine import Machine
from serve_app.config.paths import redacted
from serve_app.config.variables import Variables
from serve_app.errors import ConfigError
from serve_app.store.source import parse_source

_AUTO_SLOTS = 4
_SPARE_HTTP_THREADS = 4
_REPO_TO_FILE = {"MODEL_NAME": "MODEL_FILE", "LLAMA_CACHED_MODEL": "LLAMA_CACHED_GGUF_PATH"}


def name_for(source: str) -> str:
    """An application name that people will recognise the model by."""
    last = PurePosixPath(redacted(source)).name.partition(":")[0].lower()
    name = re.sub(r"[^\w.-]+", "-", re.sub(r"[.-]gguf$", "", last)).strip("-") or "model"
    return "model" if name == "ingress" else name


def files(variables: Variables, options: CommandLine) -> dict[str, Any]:
    """The weights, and whatever is loaded with them."""
    found: dict[str, str] = {}
    for repo, file in _REPO_TO_FILE.items():
        if repo in variables:
            found[repo] = _in_repo(variables.text(repo), variables.text(file))
        elif file in variables:
            raise ConfigError(f"{file} is set, so set {repo} to the repository that holds it")
    path, hub_file = options.value("--model"), options.value("--hf-file")
    if hub := options.value("--hf-repo"):
        found[options.origin("--hf-repo")] = _in_repo(hub, hub_file)
    elif hub_file:
        raise ConfigError(f"{options.origin('--hf-file')} needs -hf, the repository that holds it")
    if url := options.value("--model-url"):
        found[options.origin("--model-url")] = url
    if path and not (hub or url):  # With -hf or a URL, -m is only the download's path.
        found[options.origin("--model")] = _path(path)
    if not found:
        raise ConfigError(f"{NAME} names no model; add -hf or -m, or set LLAMA_CACHED_MODEL")
    if len(found) > 1:
        raise ConfigError(f"{' and '.join(found)} each name a model; keep one of them")
    ((origin, source),) = found.items()
    try:
        parse_source(source)
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None

    aliases = [name.strip() for names in options.values("--alias") for name in names.split(",")]
    args = {
        "source": source,
        "aliases": list(dict.fromkeys(filter(None, [*aliases, redacted(source)]))),
        "mmproj": _either(options.value("--mmproj-url"), options.value("--mmproj")),
        "draft": _either(options.value("--hf-repo-draft"), options.value("--model-draft")),
        "lora": [_path(one) for paths in options.values("--lora") for one in paths.split(",")],
        "chat_template": _either(
            options.value("--chat-template"), options.value("--chat-template-file")
        ),
    }
    # llama-server looks for a projector only with -hf.
    no_mmproj = options.switch("--no-mmproj") or not (hub or args["mmproj"])
    return {key: value for key, value in args.items() if value} | (
        {"mmproj": False} if no_mmproj else {}
    )


def sizes(options: CommandLine, machine: Machine, concurrency: int) -> dict[str, Any]:
    """The settings that decide memory use, with llama-server's defaults."""
    slots = options.number("--parallel", -1, 256) or -1
    if slots < 0:
        # With no slot count given, llama-server always uses a unified KV cache.
        slots = min(_AUTO_SLOTS, concurrency)
        options.switch("--no-kv-unified")
        options.switch("--kv-unified")
        options.add("--kv-unified")
    args: dict[str, Any] = {
        "total_context": options.number("--ctx-size", 0) or 0,
        "slots": slots,
        "profile": "throughput",  # This profile has llama-server's default batch sizes.
        "cpus": machine.cores,
    }
    if (threads := options.number("--threads", -1, 4096) or 0) > 0:
        args["cpus"] = max(machine.cores, min(threads, machine.cpus))
        options.add("--threads", str(threads))
    if (http := options.number("--threads-http", -1, 4096) or 0) > 0:
        # With too few, health checks would wait behind a reply and the engine would seem stuck.
        options.add("--threads-http", str(max(http, slots + _SPARE_HTTP_THREADS)))
    if (cache := options.number("--cache-ram", -1)) is not None:
        args["prompt_cache"] = f"{cache if cache >= 0 else machine.memory // 4 // 2**20}MiB"
    if (idle_s := options.number("--sleep-idle-seconds", -1) or 0) > 0:
        args["sleep_after_s"] = idle_s
    for flag, task in (("--embeddings", "embed"), ("--reranking", "rerank")):
        if options.switch(flag):
            args["task"] = task
    return args


def gpus(options: CommandLine, available: int, notes: list[str]) -> int:
    """Like llama-server, take every GPU unless told otherwise."""
    layers, device = options.value("--n-gpu-layers"), options.value("--device")
    if layers and not re.fullmatch(r"-?[0-9]+|auto|all", layers):
        origin = options.origin("--n-gpu-layers")
        raise ConfigError(f"{origin} is {layers!r}, but must be a number, auto or all")
    if layers == "0" or device == "none":
        return 0
    if not available:
        if layers or device:
            notes.append("no GPU that the engine can use was found, so the model runs on the CPU")
        return 0
    for flag, value in (("--n-gpu-layers", layers), ("--device", device)):
        if value:
            options.add(flag, value)
    return available


def _in_repo(repo: str, file: str) -> str:
    # As in llama-server, a file overrides a quant.
    return f"{re.sub(r':[^/]*$', '', repo).rstrip('/')}/{file.lstrip('/')}" if file else repo


def _either(source: str, path: str) -> str:
    return source or (path and _path(path))


def _path(text: str) -> str:
    # Replicas have another working folder.
    return text if text.startswith("~") else str(Path(text).absolute())
