"""The command line and environment of an engine, decided from what its build offers."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from serve_app.config.home import drover_home
from serve_app.config.model import Profile
from serve_app.engine.build.binary import Device, devices
from serve_app.engine.options import gpu, speculation, wordpiece
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.template import built_in_templates
from serve_app.engine.options.user_args import refused_variable, split_options, user_options
from serve_app.errors import ConfigError

SOCKET = "engine.sock"
TEMPLATE = "template.jinja"

Flags = dict[str, str | None]
"""Flags and their values, with None for a switch."""

PROFILE_FLAGS: Mapping[Profile, Flags] = {
    # Running streams get one token per batch, so a small batch keeps them moving behind a prompt.
    "low_latency": {"--batch-size": "128", "--ubatch-size": "128"},
    "balanced": {"--batch-size": "512", "--ubatch-size": "512"},
    "throughput": {"--batch-size": "2048", "--ubatch-size": "512"},
}

PADDING = 256
_SECRETS = {"DROVER_API_KEYS", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}
_SECRETS |= {"API_PASSWORD", "LANGSEARCH_API_KEY", "LLAMA_SERVER_CMD_ARGS"}
_NO_GPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "ROCR_VISIBLE_DEVICES": "",
    "GGML_VK_VISIBLE_DEVICES": "",
}
# Some builds would add RDMA links, or ports between the RPC servers, to the given addresses.
_PLAIN_RPC = {"GGML_RPC_NO_RDMA": "1", "GGML_RPC_NO_COMM": "1"}


def arguments(plan: Plan, folder: Path) -> list[str]:
    """llama-server's arguments. `folder` is private, and holds SOCKET and TEMPLATE."""
    binary = plan.binary
    given = [*user_options(binary, plan.config.engine_args), *split_options(plan.extra_args)]
    overridden = {form for option in given for form in binary.flags.get(option[0], option[:1])}

    flags = _required(plan, folder)
    for flag in flags:
        if flag not in binary.flags:
            raise ConfigError(
                f"{plan.name} needs {flag}, which {binary.path} ({binary.build}) does not have; "
                "point DROVER_LLAMA_SERVER at a newer llama-server"
            )
    optional = _defaults(plan, folder) | _devices(plan, overridden)
    if plan.config.kv_store and "--kv-unified" in overridden:
        # Otherwise the engine empties idle slots before they can be saved.
        optional["--no-cache-idle-slots"] = None
    if plan.config.total_context == 0:
        optional["--fit"] = "on"  # As bare llama-server has it.
    flags |= {flag: value for flag, value in optional.items() if flag in binary.flags}
    options = [(f,) if v is None else (f, v) for f, v in flags.items() if f not in overridden]
    if wordpiece.applies(plan):
        # The engine may heed only the last --override-kv, so they are merged into one.
        overrides = [value for o in given if o[0] == "--override-kv" for value in o[1:]]
        given = [option for option in given if option[0] != "--override-kv"]
        given.append(("--override-kv", ",".join([*overrides, wordpiece.KEEP_ACCENTS])))
    return [word for option in (*options, *given) for word in option]


def environment(plan: Plan, environ: Mapping[str, str]) -> dict[str, str]:
    """The user's environment, without secrets or variables that act as refused flags."""
    env = {
        # CUDA's default kernel cache is small, and in a home folder that a container loses.
        "CUDA_CACHE_PATH": str(drover_home() / "cuda-kernels"),
        "CUDA_CACHE_MAXSIZE": str(4 * 2**30),
        # An engine that aborts would run a debugger, whose output buries the cause.
        "GGML_NO_BACKTRACE": "1",
        **environ,
        **plan.binary.env,
        # Ray sets this from the CPU grant, which may exceed the quota; BLAS libraries follow it.
        "OMP_NUM_THREADS": str(engine_threads(plan)),
        **({} if plan.config.gpus else _NO_GPU),
        **(_PLAIN_RPC if plan.config.nodes > 1 else {}),
    }
    return {k: v for k, v in env.items() if k not in _SECRETS and not refused_variable(k)}


def granted_gpus(plan: Plan) -> list[Device]:
    """The GPUs that the engine may use. This runs the engine, so it blocks."""
    env = environment(plan, os.environ)
    return gpu.granted(plan, devices(plan.binary, env), env) if plan.config.gpus else []


def value_of(args: Sequence[str], *forms: str) -> str | None:
    """The value that a command line gives last to any of these flags."""
    values = [option[1] for option in split_options(args) if option[0] in forms and option[1:]]
    return values[-1] if values else None


def engine_threads(plan: Plan) -> int:
    asked = value_of(plan.config.engine_args, "-t", "--threads") or ""
    return int(asked) if asked.isdigit() and int(asked) else plan.threads


def padded(tokens: int) -> int:
    """The engine sizes its caches, and divides them between the slots, in steps."""
    return -(-tokens // PADDING) * PADDING


def _required(plan: Plan, folder: Path) -> Flags:
    config = plan.config
    flags: Flags = {
        "--model": str(plan.weights),
        "--host": str(folder / SOCKET),
        "--parallel": str(config.slots),
        "--ctx-size": str(padded(plan.context) * config.slots),
        "--threads": str(plan.threads),
        "--metrics": None,
    }
    if config.total_context is not None:
        flags["--ctx-size"] = str(config.total_context)
    if plan.task != "generate":
        flags["--embeddings" if plan.task == "embed" else "--reranking"] = None
    if plan.mmproj:
        flags["--mmproj"] = str(plan.mmproj)
    if plan.draft:
        flags["--model-draft"] = str(plan.draft)
    if plan.loras:
        flags["--lora"] = ",".join(_csv_field(str(path)) for path in plan.loras)
    if config.chat_template in built_in_templates(plan.binary):
        flags["--chat-template"] = config.chat_template
    elif config.chat_template:
        flags["--chat-template-file"] = str(folder / TEMPLATE)
    return flags


def _defaults(plan: Plan, folder: Path) -> Flags:
    config = plan.config
    flags: Flags = {
        "--alias": plan.name.replace(",", "-"),
        "--no-webui": None,
        "--offline": None,
        "--log-prefix": None,
        "--log-colors": "off",
        # The watchdog would take the engine's pings for progress.
        "--sse-ping-interval": "-1",
        # Drover's own warm-up, or the waking request, does this work and more.
        "--no-warmup": None,
        **PROFILE_FLAGS[config.profile],
    }
    if plan.task != "generate":
        # An input is encoded in one piece, so the batch must hold the longest.
        size = str(padded(plan.context))
        flags["--no-cache-idle-slots"] = None
        return flags | {"--batch-size": size, "--ubatch-size": size, "--cache-ram": "0"}

    flags["--cache-ram"] = str(-(-config.prompt_cache // 2**20))
    flags["--ctx-checkpoints"] = str(plan.checkpoints)
    flags["--slot-save-path"] = str(folder)
    flags["--no-context-shift"] = None
    # With Jinja on, the engine reads any built-in name except chatml as the template's text.
    legacy = config.chat_template in set(built_in_templates(plan.binary)) - {"chatml"}
    flags["--no-jinja" if legacy else "--jinja"] = None
    if config.kv_store:
        # A call that names its slot consults the RAM cache only above this similarity.
        flags["--slot-prompt-similarity"] = "0.000001"
    if plan.mmproj:
        # Some models need all the tokens of an image in one batch.
        flags.pop("--batch-size", None)
        flags.pop("--ubatch-size", None)
    if kind := speculation.type_to_name(plan):
        flags["--spec-type"] = kind
    return flags


def _devices(plan: Plan, overridden: set[str]) -> Flags:
    if "--rpc" in overridden:
        # The flags from `multinode.group` name the devices, local and remote.
        return {}
    if not plan.config.gpus:
        flags: Flags = {"--device": "none", "--fit": "off"}
        if plan.draft:
            flags["--device-draft"] = "none"
        if plan.mmproj:
            flags["--no-mmproj-offload"] = None
        return flags
    flags = {"--device": ",".join(device.name for device in plan.gpus)}
    return flags if "--n-gpu-layers" in overridden else flags | dict(plan.offload)


def _csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text
