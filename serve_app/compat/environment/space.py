"""A Hugging Face Space's variables, as the llama-server options that they stand for."""

from serve_app.compat.environment.machine import DATA, Machine
from serve_app.config.variables import Variables
from serve_app.engine.options.user_args import Option

PORT = 7860
_BATCHES = {"low_latency": (64, 64), "balanced": (128, 128), "throughput": (512, 512)}
_CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
_OPENMP = {"OMP_PROC_BIND": "FALSE", "OMP_PLACES": "cores", "OMP_WAIT_POLICY": "PASSIVE"}
_THREE_WAYS = ("on", "off", "auto")


def options(variables: Variables, machine: Machine) -> list[Option]:
    batch, ubatch = _BATCHES[variables.choice("PERF_PROFILE", _BATCHES, "balanced")]
    threads = _threads(variables, "THREADS", machine.cpus)
    values = {
        "--parallel": 1,
        "--ctx-size": variables.number("CTX_SIZE", 4096, 0),
        "--threads": threads,
        "--threads-batch": _threads(variables, "THREADS_BATCH", threads),
        "--batch-size": variables.number("BATCH_SIZE", batch, 1),
        "--ubatch-size": variables.number("UBATCH_SIZE", ubatch, 1),
        "--cache-type-k": variables.choice("CACHE_TYPE_K", _CACHE_TYPES, "f16"),
        "--cache-type-v": variables.choice("CACHE_TYPE_V", _CACHE_TYPES, "f16"),
        "--flash-attn": variables.choice("FLASH_ATTN", _THREE_WAYS, "on"),
        "--threads-http": variables.number("HTTP_THREADS", 1, -1, 4096),
        "--log-verbosity": variables.number("LOG_VERBOSITY", 1, 0),
    }
    if (reasoning := variables.choice("REASONING", _THREE_WAYS, "auto")) != "auto":
        values["--reasoning"] = reasoning
    return [
        *((flag, str(value)) for flag, value in values.items()),
        ("--mmap" if variables.flag("MMAP") else "--no-mmap",),
        ("--no-warmup" if variables.flag("NO_WARMUP") else "--warmup",),
    ]


def environment(variables: Variables, machine: Machine) -> dict[str, str]:
    """The environment variables of the model's replica."""
    env = {name: variables.text(name, default) for name, default in _OPENMP.items()}
    if machine.has_data:
        if "HF_HUB_CACHE" not in variables and "HF_HOME" not in variables:
            env["HF_HUB_CACHE"] = f"{DATA}/huggingface/hub"
        if "DROVER_HOME" not in variables:
            env["DROVER_HOME"] = f"{DATA}/drover"
    return env


def _threads(variables: Variables, name: str, default: int) -> int:
    if variables.text(name).lower() == "auto":
        return default
    asked = variables.number(name, default, -1, 4096)
    return asked if asked > 0 else default
