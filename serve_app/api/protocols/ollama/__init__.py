"""Ollama's API."""

from serve_app.api.protocol import ApiProtocol, InfoRoute, ResourceRoute, Route
from serve_app.api.protocols.ollama import chat, editing, generate, models, vectors
from serve_app.api.protocols.ollama.loading import loading_or_generating
from serve_app.api.protocols.ollama.renderer import render_error

VERSION = "0.24.0"
"""The release whose replies these follow. Clients turn features on by it."""

PROTOCOL = ApiProtocol(
    routes=(
        Route("/api/chat", loading_or_generating(chat.parse, ("messages",), chat.NO_TEXT)),
        Route(
            "/api/generate",
            loading_or_generating(generate.parse, generate.INPUTS, generate.NO_TEXT),
        ),
        Route("/api/embed", vectors.embed),
        Route("/api/embeddings", vectors.embed_one),
        Route("/api/show", models.show),
        ResourceRoute("POST", "/api/pull", editing.pull),
        ResourceRoute("DELETE", "/api/delete", editing.delete),
        InfoRoute("/api/tags", models.tags),
        InfoRoute("/api/ps", models.running),
        InfoRoute("/api/version", lambda: {"version": VERSION}, public=True),
        # Ollama's command line asks this before anything else.
        InfoRoute("/", lambda: "Drover is running", public=True),
    ),
    render_error=render_error,
    prefix="/api/",
)
