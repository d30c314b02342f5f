"""Everything that is decided before an engine starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from serve_app.config.model import ModelConfig, Task
from serve_app.engine.build.binary import Binary


@dataclass(frozen=True)
class Plan:
    binary: Binary
    config: ModelConfig
    name: str
    weights: Path
    task: Task
    context: int
    """Tokens for each slot."""
    threads: int
    cores: tuple[int, ...] | None = None
    """The CPUs to pin the engine to, if any."""
    mmproj: Path | None = None
    draft: Path | None = None
    loras: tuple[Path, ...] = ()
    content_id: str = ""
    """Names the model's content, wherever its files are. Saved prompt caches are keyed by it."""
    weights_bytes: int = 0
    kv_bytes: int = 0
    """The KV cache of all slots together."""
    layers: int = 0
    tensors: Mapping[str, int] = field(default_factory=dict, repr=False, hash=False)
    """Each tensor's bytes by its name, for dividing the model between nodes."""
    uncased_wordpiece: bool = False
    """Whether its reference tokenizer is known to be BERT's, with lower case and no accents."""
    extra_args: tuple[str, ...] = ()
    """Drover's own further arguments. Unlike `engine_args`, they are not checked."""
