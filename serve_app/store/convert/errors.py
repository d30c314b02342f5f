"""The two ways in which a conversion fails."""

import json
from collections.abc import Iterable

from serve_app.errors import ModelError


def unsupported(cause: str) -> ModelError:
    return ModelError(
        f"cannot convert this model: {cause}. Use a repository that has a GGUF of it, or convert "
        "it with llama.cpp's convert_hf_to_gguf.py and give that file as the source.",
        code="unsupported_model",
    )


def damaged(file: str, cause: str) -> ModelError:
    return ModelError(
        f"cannot convert this model: {file} {cause}. Download or copy that file again.",
        code="damaged_model",
    )


def quoted(value: object) -> str:
    """A value from a model's files, short and on one line."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 160 else f"{text[:157]}..."


def quoted_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - 3} more" if len(ordered) > 3 else ""
    return ", ".join(map(quoted, ordered[:3])) + more
