"""OpenAI's API."""

from serve_app.api.protocol import ApiProtocol, InfoRoute, Route, generating
from serve_app.api.protocols.openai import chat, completions, models, responses, vectors

PROTOCOL = ApiProtocol(
    routes=(
        Route("/v1/chat/completions", generating(chat.parse)),
        Route("/v1/completions", generating(completions.parse)),
        Route("/v1/embeddings", vectors.embed),
        Route("/v1/rerank", vectors.rerank),
        Route("/v1/responses", generating(responses.parse)),
        InfoRoute("/v1/responses/{rest:path}", responses.stored, ("GET", "POST", "DELETE")),
        InfoRoute("/v1/models", models.listing),
        InfoRoute("/v1/models/{name:path}", models.retrieve),
    )
)
