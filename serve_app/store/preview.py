"""A model's files as the engine would size them, before any weights are downloaded."""

from collections.abc import Callable
from pathlib import Path

from serve_app.config.model import ModelConfig
from serve_app.store.prepare import PreparedModel


def preview(
    config: ModelConfig, folder: Path, report: Callable[[str], None] | None = None
) -> PreparedModel:
    """Like `prepare`, but each file that is not here becomes a header-only one in `folder`."""
    raise NotImplementedError


def other_quants(config: ModelConfig) -> list[tuple[str, int]]:
    """The source's other quantisations with the bytes of their weights, largest first."""
    raise NotImplementedError
