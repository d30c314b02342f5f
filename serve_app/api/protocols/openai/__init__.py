"""OpenAI's API, and the rerank routes that usually stand beside it."""

from dataclasses import replace

from serve_app.api.protocol import AnyRoute, ApiProtocol, InfoRoute, Route, SocketRoute, generating
from serve_app.api.protocols.openai import chat, completions, models, vectors
from serve_app.api.protocols.openai.responses import request as responses
from serve_app.api.protocols.openai.responses.websocket import ResponseSession

_ROUTES: tuple[AnyRoute, ...] = (
    Route("/v1/chat/completions", generating(chat.parse)),
    Route("/v1/completions", generating(completions.parse)),
    Route("/v1/embeddings", vectors.embed),
    Route("/v1/rerank", vectors.rerank),
    Route("/v1/responses", generating(responses.parse)),
    SocketRoute("/v1/responses", ResponseSession),
    Route("/v1/responses/input_tokens", responses.count_tokens),
    InfoRoute("/v1/responses/{rest:path}", responses.stored, ("GET", "POST", "DELETE")),
    InfoRoute("/v1/models", models.listing, headers=("anthropic-version",)),
    InfoRoute("/v1/models/{name:path}", models.retrieve, headers=("anthropic-version",)),
)

PROTOCOL = ApiProtocol(
    routes=(
        *(replace(route, aliases=(route.path.removeprefix("/v1"),)) for route in _ROUTES),
        Route("/v2/rerank", vectors.rerank_v2),
    )
)
