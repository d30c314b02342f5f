"""/v1/chat/completions."""

from serve_app.api.generation.chat import merge_chat
from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Parsed
from serve_app.api.protocols.openai.chunks import ChunkRenderer
from serve_app.config.ingress import IngressConfig


class ChatRenderer(ChunkRenderer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    merge = staticmethod(merge_chat)


def parse(fields: Fields, config: IngressConfig) -> Parsed:
    stream, renderer = fields.flag("stream"), ChatRenderer.for_request(fields)
    return Parsed(ChatRequest.parse(fields, config).prepare, renderer, stream)
