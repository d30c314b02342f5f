"""The caches that llama-fit-params has no flag for, worked out from those that it has."""

from dataclasses import replace

from serve_app.engine.options.arguments import PADDING, padded
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.user_settings import UserSettings
from serve_app.engine.sizing.estimate import Estimator, Usage

# The figures are whole MiB, so a slot's state is measured over this many.
_SAMPLE_SLOTS = 16


def usage(estimator: Estimator, plan: Plan, snapshots: int = 0) -> dict[str, Usage]:
    """The model's figures by device, with `snapshots` more copies of each recurrent state."""
    slots = plan.config.slots
    if slots > 1 and UserSettings(plan).switch("--kv-unified"):
        rows, states = _unified(estimator, plan), slots - 1 + slots * snapshots
    else:
        rows, states = estimator.usage(plan), slots * snapshots
    state = _recurrent_state(estimator, plan) if states else {}
    return {name: _grown(row, states * state.get(name, 0)) for name, row in rows.items()}


def _unified(estimator: Estimator, plan: Plan) -> dict[str, Usage]:
    """A unified cache is that of one slot, except that its sliding layers hold every window."""
    alone = _with(plan, "--parallel", "1")
    rows = estimator.usage(alone)
    window, batch, tokens = estimator.geometry(alone)
    one, every = (min(tokens, padded(window * n + batch)) for n in (1, plan.config.slots))
    if not window or one == every:
        return rows
    # Sliding layers hold `one` tokens in the first answer, and all `tokens` in this one.
    full = estimator.usage(_with(alone, "--swa-full"))
    return {
        name: _grown(row, (full[name].kv_cache - row.kv_cache) * (every - one) // (tokens - one))
        for name, row in rows.items()
    }


def _recurrent_state(estimator: Estimator, plan: Plan) -> dict[str, int]:
    """With no windows and the same tokens in all, a further slot costs only its state."""
    fixed = _with(plan, "--swa-full", "--ctx-size", str(PADDING * _SAMPLE_SLOTS))
    one, many = (estimator.usage(_with(fixed, "--parallel", str(n))) for n in (1, _SAMPLE_SLOTS))
    return {name: (many[name].kv_cache - one[name].kv_cache) // (_SAMPLE_SLOTS - 1) for name in one}


def _grown(row: Usage, size: int) -> Usage:
    return row._replace(kv_cache=row.kv_cache + size)


def _with(plan: Plan, *words: str) -> Plan:
    return replace(plan, extra_args=(*plan.extra_args, *words))
