"""Anthropic's Messages API."""

from serve_app.api.protocol import ApiProtocol, Route, generating
from serve_app.api.protocols.anthropic import messages

PROTOCOL = ApiProtocol(
    routes=(
        Route("/v1/messages", generating(messages.parse)),
        Route("/v1/messages/count_tokens", messages.count_tokens),
    ),
    render_error=messages.render_error,
    prefix="/v1/messages",
)
