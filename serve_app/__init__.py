"""Drover: llama.cpp as an autoscaling, OpenAI-compatible service on Ray Serve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from serve_app.app import build_ingress, build_model
    from serve_app.jobs.client import connect
    from serve_app.jobs.stages import add_completions, add_embeddings

__all__ = ["add_completions", "add_embeddings", "build_ingress", "build_model", "connect"]

# Loaded on first use: a replica or a CLI command should not pay for what it never calls.
_MODULES = {
    "add_completions": "serve_app.jobs.stages",
    "add_embeddings": "serve_app.jobs.stages",
    "build_ingress": "serve_app.app",
    "build_model": "serve_app.app",
    "connect": "serve_app.jobs.client",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'serve_app' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
