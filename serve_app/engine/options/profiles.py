"""The engine settings behind each `profile`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from serve_app.config.model import Profile


@dataclass(frozen=True)
class Tuning:
    flags: Mapping[str, str | None] = field(default_factory=dict)
    """Flags and their values, None for a switch. Those that a build lacks are left out."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables for the engine, unless the operator has set them."""


PROFILES: Mapping[Profile, Tuning] = {
    # Running streams get one token per batch, so a small batch keeps them moving behind a prompt.
    "low_latency": Tuning({"--batch-size": "128", "--ubatch-size": "128"}),
    "balanced": Tuning({"--batch-size": "512", "--ubatch-size": "512"}),
    "throughput": Tuning({"--batch-size": "2048", "--ubatch-size": "512"}),
}
