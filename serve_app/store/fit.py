"""Whether a model fits in memory, from its header alone."""

from serve_app.errors import ModelError
from serve_app.store.disk import human
from serve_app.store.prepare import PreparedModel

_ENGINE = 128 * 2**20  # the program, its vocabulary and its compute buffers, at the least


def require_fit(model: PreparedModel, *, tokens: int, prompt_cache: int, available: int) -> None:
    parts = memory_needed(model, tokens, prompt_cache)
    if (needed := sum(parts.values())) <= available:
        return
    figures = ", ".join(f"{name} {human(size)}" for name, size in parts.items() if size)
    remedy = "Choose a smaller quant or model, or a node with more memory"
    if model.size_bytes + _ENGINE < available:
        remedy = "Lower `context`, `slots` or `prompt_cache`, or choose a smaller quant"
    raise ModelError(
        f"{model.weights.name} needs about {human(needed)} ({figures}), and "
        f"{human(available)} is available. {remedy}"
    )


def require_cache_fit(*, prompt_cache: int, available: int) -> None:
    """Check only the prompt cache, for a model whose weights are on GPUs or other nodes."""
    if prompt_cache + _ENGINE > available:
        raise ModelError(
            f"the prompt cache and the engine need about {human(prompt_cache + _ENGINE)}, and "
            f"{human(available)} is available. Lower `prompt_cache`"
        )


def memory_needed(model: PreparedModel, tokens: int, prompt_cache: int) -> dict[str, int]:
    """Bytes, by use, for one replica that holds `tokens` tokens over all its slots."""
    headers = filter(None, (model.header, model.draft_header))
    return {
        "weights": model.size_bytes,
        f"KV cache for {tokens:,} tokens": sum(header.kv_bytes(tokens) for header in headers),
        "prompt cache": prompt_cache if model.header.task == "generate" else 0,
        "engine": _ENGINE,
    }
