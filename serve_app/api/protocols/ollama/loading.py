"""A request with no input, which asks Ollama to load a model, or to unload it."""

import re
from collections.abc import Callable, Sequence

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Handler, Parsed, Stream, generating
from serve_app.api.protocols.ollama.renderer import heading
from serve_app.api.request.stages import ApiRequest, EngineRequest
from serve_app.config.ingress import IngressConfig

_AT_ONCE = re.compile(r"0+(\.0*)?[a-z]*")


def loading_or_generating(
    parse: Callable[[Fields, IngressConfig], Parsed], inputs: Sequence[str], no_text: Json
) -> Handler:
    generate = generating(parse)

    async def handle(request: ApiRequest, body: Json) -> Json | Stream:
        if body.get("keep_alive") is not None:
            # One client may not decide how long a shared model stays in memory.
            request.ignored.add("keep_alive")
        if any(body.get(name) for name in inputs):
            return await generate(request, body)
        resolved = request.resolve(body, None)
        unload = _AT_ONCE.fullmatch(str(body.get("keep_alive"))[:20])
        if not unload:
            await (await resolved.admit()).fetch(EngineRequest("/tokenize", {"content": ""}, 0))
        ending = {"done": True, "done_reason": "unload" if unload else "load"}
        return heading(resolved.name) | no_text | ending

    return handle
