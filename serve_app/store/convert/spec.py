"""What a GGUF will hold, decided from a checkpoint's config and tokenizer files alone."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

Metadata = dict[str, bool | int | float | str | list[int] | list[str]]

# Bounded, so that a wrong config.json is refused before anything of that size is built.
Dimension = Annotated[int, Field(gt=0, le=2**24)]
Layers = Annotated[int, Field(gt=0, le=512)]


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of the GGUF, and where it comes from."""

    name: str
    # Empty for one that the converter computes.
    source: str
    shape: tuple[int, ...]
    # The rows come in heads of this size, each to be reordered for llama.cpp's rotary embedding.
    rotary_head: int = 0
    # Stored as F32 whatever the file's type is. Vectors always are.
    exact: bool = False


@dataclass(frozen=True)
class GgufSpec:
    architecture: str
    metadata: Metadata
    tensors: list[TensorSpec]
    # Matches the checkpoint's tensors that play no part in the result. Any other is refused.
    unused: str
    # Tensors that a checkpoint may hold only as copies, each with its original.
    tied: dict[str, str] = field(default_factory=dict)
    # What some checkpoints put before their tensors' names.
    prefix: str = ""
    # Set if segments.py computes layer 0: the id of the token between query and document.
    separator: int | None = None
