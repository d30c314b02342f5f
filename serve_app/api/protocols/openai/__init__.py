"""OpenAI's API, and the rerank routes that usually stand beside it."""

from dataclasses import replace

from serve_app.api.protocol import (
    AnyRoute,
    ApiProtocol,
    InfoRoute,
    ResourceRoute,
    Route,
    SocketRoute,
    generating,
)
from serve_app.api.protocols.openai import batches, chat, completions, files, models, vectors
from serve_app.api.protocols.openai.responses import background, create, stored
from serve_app.api.protocols.openai.responses.websocket import ResponseSession

_ROUTES: tuple[AnyRoute, ...] = (
    Route("/v1/chat/completions", generating(chat.parse)),
    Route("/v1/completions", generating(completions.parse)),
    Route("/v1/embeddings", vectors.embed),
    Route("/v1/rerank", vectors.rerank),
    Route("/v1/responses", create.create),
    SocketRoute("/v1/responses", ResponseSession),
    Route("/v1/responses/input_tokens", create.count_tokens),
    Route("/v1/responses/compact", create.compact),
    ResourceRoute("GET", "/v1/responses/{id}/input_items", stored.input_items),
    ResourceRoute("GET", "/v1/responses/{id:path}", stored.retrieve),
    ResourceRoute("DELETE", "/v1/responses/{id:path}", stored.delete),
    ResourceRoute("POST", "/v1/responses/{id:path}", stored.cancel),
    ResourceRoute("POST", "/v1/files", files.create),
    ResourceRoute("GET", "/v1/files", files.listing),
    ResourceRoute("GET", "/v1/files/{id}", files.retrieve),
    ResourceRoute("DELETE", "/v1/files/{id}", files.delete),
    ResourceRoute("GET", "/v1/files/{id}/content", files.content),
    ResourceRoute("POST", "/v1/batches", batches.create),
    ResourceRoute("GET", "/v1/batches", batches.listing),
    ResourceRoute("GET", "/v1/batches/{id}", batches.retrieve),
    ResourceRoute("POST", "/v1/batches/{id}/cancel", batches.cancel),
    InfoRoute("/v1/models", models.listing, headers=("anthropic-version",)),
    InfoRoute("/v1/models/{name:path}", models.retrieve, headers=("anthropic-version",)),
)

PROTOCOL = ApiProtocol(
    routes=(
        *(replace(route, aliases=(route.path.removeprefix("/v1"),)) for route in _ROUTES),
        Route("/v2/rerank", vectors.rerank_v2),
    ),
    workers=(background.work,),
)
