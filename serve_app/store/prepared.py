"""A model whose files are on this node, verified, and safe from eviction."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from serve_app.store.gguf_file import GgufFile
from serve_app.store.header import Header
from serve_app.store.parts import ModelPart
from serve_app.store.request import ModelFiles
from serve_app.store.verify import unreadable

_SAMPLE = 2048


@dataclass(frozen=True)
class PreparedModel:
    weights: Path
    """The first shard, by its link's name."""
    mmproj: Path | None
    draft: Path | None
    loras: tuple[Path, ...]
    files: tuple[Path, ...]
    header: Header
    size_bytes: int
    draft_header: Header | None = None
    staged: bool = False
    """Whether every file is a copy in the staging folder."""
    content: tuple[GgufFile, ...] = field(default=(), repr=False)
    """The files that decide what the model computes: all but the draft."""
    found: Mapping[ModelPart, ModelFiles] = field(default_factory=dict, repr=False)
    """The files of each source."""
    locks: ExitStack = field(default_factory=ExitStack, repr=False)

    @cached_property
    def content_id(self) -> str:
        """A digest of each header and of the start, middle and end of every tensor.

        It costs a seek or two for each tensor, so it is read on first use. `prepare` has already
        done that for a model with a `kv_store`.
        """
        digest = hashlib.sha256()
        for file in self.content:
            try:
                with file.path.open("rb") as handle:
                    digest.update(handle.read(file.data_start))
                    for _, offset, size in file.tensors:
                        length, start = min(size, _SAMPLE), file.data_start + offset
                        for at in (0, (size - length) // 2, size - length):
                            digest.update(os.pread(handle.fileno(), length, start + at))
            except OSError as error:
                raise unreadable(file.path, error) from None
        return digest.hexdigest()[:32]

    def release(self) -> None:
        """Allow the files to be evicted or pruned."""
        self.locks.close()
