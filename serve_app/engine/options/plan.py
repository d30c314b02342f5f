"""Everything that is decided before an engine starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from serve_app.config.model import ModelConfig, Task
from serve_app.engine.build.binary import Binary, Device


@dataclass(frozen=True)
class Footprint:
    """The bytes that one replica takes, by use and by place."""

    weights: int = 0
    """With the projector, the draft and the adapters."""
    kv_cache: int = 0
    """Of all slots together."""
    compute: int = 0
    checkpoints: int = 0
    prompt_cache: int = 0
    devices: tuple[int, ...] = ()
    """The part of the total that is on each GPU."""
    spilled: int = 0
    """The part that is on the CPU only because the GPUs are full."""
    mapped: int = 0
    """The weights that are read from the file in place. Replicas on one node share them."""
    unified: bool = False
    """Whether the GPUs use the node's own memory."""

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.compute + self.checkpoints + self.prompt_cache

    @property
    def host(self) -> int:
        """The part that comes out of the node's memory."""
        return self.total if self.unified else self.total - sum(self.devices)


class Head(NamedTuple):
    """Layers that draft tokens from a model's hidden state, such as MTP's."""

    weights: int
    keys: int
    values: int
    """`keys` and `values` are the numbers that it caches for each token."""


@dataclass(frozen=True)
class Plan:
    binary: Binary
    config: ModelConfig
    """Once the plan is sized, its `slots` and `prompt_cache` are what the engine gets."""
    name: str
    weights: Path
    task: Task
    context: int
    """Tokens for each slot."""
    threads: int
    cores: tuple[int, ...] | None = None
    """The CPUs to pin the engine to, if any."""
    gpus: tuple[Device, ...] = ()
    offload: tuple[tuple[str, str], ...] = (("--n-gpu-layers", "999"), ("--fit", "off"))
    """The flags that say which layers and experts go on the GPUs."""
    checkpoints: int = 8
    """The most context checkpoints for each slot."""
    footprint: Footprint = Footprint()
    mmproj: Path | None = None
    draft: Path | None = None
    draft_type: str | None = "draft-simple"
    """The draft's `--spec-type`. None for a kind that Drover does not know."""
    draft_detectable: bool = False
    """Whether a recent engine can tell that from the file."""
    head: Head | None = None
    """The one in the draft's file, or with no draft, in the model's own."""
    loras: tuple[Path, ...] = ()
    content_id: str = ""
    """Names the model's content, wherever its files are. Saved prompt caches are keyed by it."""
    weights_bytes: int = 0
    """The size of all its files."""
    architecture: str = ""
    quantisation: str = ""
    trained_context: int | None = None
    layers: int = 0
    tensors: Mapping[str, int] = field(default_factory=dict, repr=False, hash=False)
    """Each tensor's bytes by its name, for dividing the model between nodes."""
    uncased_wordpiece: bool = False
    """Whether its reference tokenizer is known to be BERT's, with lower case and no accents."""
    extra_args: tuple[str, ...] = ()
    """Drover's own further arguments. Unlike `engine_args`, they are not checked."""
    notes: tuple[str, ...] = ()
    """What its user should know although it runs. The log and the status show them."""
