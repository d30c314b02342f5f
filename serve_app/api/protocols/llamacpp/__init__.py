"""llama-server's own API."""

from serve_app.api.protocol import ApiProtocol, InfoRoute, Route, generating
from serve_app.api.protocols.llamacpp import completion, props, tokens

PROTOCOL = ApiProtocol(
    routes=(
        Route("/completion", generating(completion.parse_completion)),
        Route("/infill", generating(completion.parse_infill)),
        Route("/tokenize", tokens.tokenize),
        Route("/detokenize", tokens.detokenize),
        InfoRoute("/props", props.props, query=("model",)),
    )
)
