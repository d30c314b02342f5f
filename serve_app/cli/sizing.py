"""Says what models take of this machine."""

from collections.abc import Sequence

from serve_app.cluster.scaling import memory
from serve_app.config.units import human
from serve_app.engine.options.plan import Plan


def summary(plan: Plan) -> str:
    slots, footprint = plan.config.slots, plan.footprint
    tokens = f"{plan.context:,} tokens in each of {slots} slots"
    if plan.config.total_context is not None:
        tokens = f"{plan.config.total_context or plan.trained_context or 0:,} tokens in all"
    elif slots == 1:
        tokens = f"{plan.context:,} tokens in one slot"
    names = ", ".join(device.description or device.name for device in plan.gpus)
    on_gpus = f", {human(sum(footprint.devices))} of it on {names}" if plan.gpus else ""
    return f"{tokens}, {human(footprint.total)}{on_gpus}"


def crowded(plans: Sequence[Plan]) -> str | None:
    """Why the replicas that never stop or sleep can't all run on this machine."""
    always = [(p, p.config.min_replicas) for p in plans if not p.config.sleep_after_s]
    claims = [memory.claim_for(plan) for plan, count in always for _ in range(count)]
    if len(claims) < 2 or memory.fits(claims[0], claims[1:]):
        return None
    shares = ", ".join(
        f"{p.name} {n} x {human(memory.claim_for(p).needed)}" for p, n in always if n
    )
    return (
        f"the models' min_replicas need {human(memory.used(claims))} of memory ({shares}), and "
        f"this machine has {human(claims[0].node_total)} for them and Ray. Lower `context` or "
        "`slots`, or set `autoscaling: {min_replicas: 0}` so that models take turns"
    )
