"""Writing a small file so that a reader, or a kill, finds the old one or the new one whole."""

import os
import tempfile
from pathlib import Path


def save(path: Path, text: str, mode: int = 0o600) -> None:
    descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            os.fchmod(descriptor, mode)
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
