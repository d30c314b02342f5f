"""Speculative decoding: the types that an engine will use, and when it must be told them."""

from dataclasses import replace
from pathlib import Path

from serve_app.engine.build.binary import build_number
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.user_args import split_options
from serve_app.engine.options.user_settings import UserSettings

_DETECTING_BUILD = 11669
"""The oldest that is known to tell a head's type from its file."""
_DRAFT_FLAGS = {
    "--cache-type-k": "-ctkd",
    "--cache-type-v": "-ctvd",
    "--device": "-devd",
    "--n-gpu-layers": "-ngld",
    "--override-tensor": "-otd",
    "--cpu-moe": "-cmoed",
    "--n-cpu-moe": "-ncmoed",
}
"""Flags that a draft does not take from its model, each with the one that it has instead."""


def type_to_name(plan: Plan) -> str | None:
    """The `--spec-type` that the draft needs. None if the user or the engine chooses it.

    With no type, the engine loads a whole model and never uses it, and crashes on a head.
    """
    if not plan.draft or not plan.draft_type or plan.draft_type not in plan.binary.help:
        return None
    user = UserSettings(plan)
    detects = (build_number(plan.binary.build) or 0) >= _DETECTING_BUILD
    # --spec-default adds a type of its own, and then the engine looks for no other.
    detected = plan.draft_detectable and detects and not user.switch("--spec-default")
    return None if detected or user.items("--spec-type") else plan.draft_type


def uses_head(plan: Plan) -> bool:
    return plan.head is not None and bool(_draft_types(plan) - {"draft-simple"})


def unused_draft(plan: Plan) -> tuple[str, ...]:
    """A note, if the user's `--spec-type` leaves the draft out."""
    if not plan.draft or not plan.draft_type or _draft_types(plan):
        return ()
    return (
        f"--spec-type names no type for the draft, so the engine may ignore it or crash; "
        f"add {plan.draft_type} to its list, or remove `draft`",
    )


def draft_alone(plan: Plan, draft: Path) -> Plan:
    """The plan of an engine whose model is the draft, set up as the draft will be."""
    flags, user = plan.binary.flags, UserSettings(plan)
    dropped = {form for flag in (*_DRAFT_FLAGS, "--n-cpu-ffn") for form in flags.get(flag, ())}
    options = [o for o in split_options(plan.config.engine_args) if o[0] not in dropped]
    # Named, so that the model's cache types in a variable or in config.ini do not apply.
    options += [(flag, "f16") for flag in ("--cache-type-k", "--cache-type-v") if flag in flags]
    for flag, own in _DRAFT_FLAGS.items():
        options += [(flag, *values) for _, *values in user.given(own)]
    if batch := user.number("--spec-draft-n-ubatch"):
        options.append(("--ubatch-size", str(batch)))
    words = tuple(word for option in options for word in option)
    total = plan.config.total_context
    # Zero is the model's trained length, and the draft gets as much, whatever its own.
    update = {"engine_args": words, "total_context": plan.trained_context if total == 0 else total}
    config = plan.config.model_copy(update=update)
    return replace(plan, weights=draft, config=config, offload=Plan.offload)


def _draft_types(plan: Plan) -> set[str]:
    implied = [plan.draft_type] if plan.draft and plan.draft_type else []
    named = UserSettings(plan).items("--spec-type") or implied
    return {kind for kind in named if kind.startswith("draft")}
