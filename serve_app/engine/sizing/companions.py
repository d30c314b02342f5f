"""What an engine loads beside its model and llama-fit-params can't build, by device."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from serve_app.engine.options.plan import Head, Plan
from serve_app.engine.options.user_settings import UserSettings
from serve_app.engine.sizing.estimate import HOST, Usage

Rows = Iterator[tuple[str, Usage]]

_PROJECTOR_BUFFERS = 384 * 2**20
_BYTES_PER_32 = {
    "f32": 128, "q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18, "iq4_nl": 18,
}  # fmt: skip
_ADAPTER_FLAGS = ("--lora-scaled", "--control-vector", "--control-vector-scaled")
_LOOKUP_FLAGS = ("--lookup-cache-static", "--lookup-cache-dynamic")


def files(plan: Plan) -> Rows:
    """Adapters, control vectors, n-gram tables and the projector."""
    user = UserSettings(plan)
    yield _device(plan), Usage(size_of([*plan.loras, *_adapters(user)]))
    tables = [Path(name) for flag in _LOOKUP_FLAGS if (name := user.value(flag))]
    yield HOST, Usage(size_of(tables) * plan.config.slots)  # Each slot reads its own copy.
    if plan.mmproj:
        offloaded = user.switch("--mmproj-offload", default=True)
        place = _device(plan, user.value("--mmproj-device")) if offloaded else HOST
        yield place, Usage(size_of([plan.mmproj]), compute=_PROJECTOR_BUFFERS)


def head(plan: Plan, shape: Head, compute: int) -> Rows:
    """A head for speculative decoding, whose buffers are at most its model's `compute`."""
    user = UserSettings(plan)
    # The engine's split puts the last layers on the last GPU.
    place = plan.gpus[-1].name if plan.gpus else HOST
    if plan.draft and (named := "none" if user.value("-ngld") == "0" else user.value("-devd")):
        place = _device(plan, named.split(",")[-1])
    yield place, Usage(size_of([plan.draft]) or shape.weights, compute=compute)

    keys, values = (_BYTES_PER_32.get(user.value(f"-ct{side}d") or "", 64) for side in "kv")
    pooled = plan.config.total_context == 0 and plan.trained_context
    tokens = pooled or plan.config.kv_tokens(plan.context)
    cache = tokens * (shape.keys * keys + shape.values * values) // 32
    yield place if user.switch("--kv-offload", default=True) else HOST, Usage(kv_cache=cache)


def own_bytes(plan: Plan) -> int:
    """The size of the model's files, without its projector, draft and adapters."""
    return plan.weights_bytes - size_of([plan.mmproj, plan.draft, *plan.loras])


def missing_adapters(plan: Plan) -> list[Path]:
    return [path for path in _adapters(UserSettings(plan)) if not os.access(path, os.R_OK)]


def size_of(paths: Iterable[Path | None]) -> int:
    total = 0
    for path in filter(None, paths):
        with suppress(OSError):  # The engine's own start explains a file that it can't read.
            total += path.stat().st_size
    return total


def _adapters(user: UserSettings) -> Iterator[Path]:
    for flag in _ADAPTER_FLAGS:
        for item in user.items(flag):
            # Older builds take the scale as a word of its own.
            yield Path(item.rsplit(":", 1)[0] if flag.endswith("-scaled") else item)


def _device(plan: Plan, asked: str | None = None) -> str:
    names = [device.name for device in plan.gpus]
    if asked == "none" or not names:
        return HOST
    return asked if asked in names else names[0]
