"""The chat route with `web_search_options`: results before the question, citations after."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

import orjson

from serve_app.api.body import Json
from serve_app.api.parsing import threads
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import Parsed, Stream, generating, respond
from serve_app.api.protocols.openai import chat
from serve_app.api.request.stages import ApiRequest
from serve_app.api.sse import DONE, EventParser, data_events
from serve_app.compat.search import sources
from serve_app.compat.search.client import Page, Search
from serve_app.errors import BadRequest

OPTIONS = "web_search_options"
_COUNTS = {"low": 3, "medium": 5, "high": 10}
_LONGEST_QUERY = 400
_RESERVED_TOKENS = 256
"""For the template, the words around the results, and the start of a reply."""


@dataclass(frozen=True)
class GroundedChat:
    search: Search

    async def handle(self, request: ApiRequest, body: Json) -> Json | Stream:
        if body.get(OPTIONS) is None:
            return await generating(chat.parse)(request, body)
        fields = Fields(body, ignored=request.ignored)
        options = fields.child(OPTIONS)
        size = options.choice("search_context_size", _COUNTS, "medium")
        if "user_location" in options:
            options.ignore("user_location")
        body = {key: value for key, value in body.items() if key != OPTIONS}

        async def parse(given: Json) -> Parsed:
            return await threads.parsed(
                given, lambda: chat.parse(fields.derived(given), request.config)
            )

        # A request that would be refused spends no search.
        resolved, parsed = request.resolve(body, "generate"), await parse(body)
        await parsed.prepare(admitted := await resolved.admit())
        messages = list(body["messages"])
        position, query = _question(messages)
        budget = _byte_budget(body, admitted.facts.context)

        peers = request.service.backend.peers()
        found = await self.search.find(query, _COUNTS[size], peers=peers)
        text, pages = sources.briefing(found, budget)
        asked = messages[position]["content"]
        content = text + asked if isinstance(asked, str) else [_part(text), *asked]
        messages[position] = messages[position] | {"content": content}

        reply = await respond(admitted, await parse(body | {"messages": messages}))
        if isinstance(reply, Stream):
            return replace(reply, chunks=_cited(reply.chunks, pages))
        for choice in reply["choices"]:
            message = choice["message"]
            message["annotations"] = sources.citations(message["content"] or "", pages)
        return reply


def _part(text: str) -> Json:
    return {"type": "text", "text": text}


def _texts(message: Json) -> list[str]:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return [text for text in texts if isinstance(text, str)]


def _question(messages: list[Json]) -> tuple[int, str]:
    """Where the last user message is, and the query that it makes."""
    position = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=None)
    if position is None or not (text := " ".join(_texts(messages[position])).strip()):
        raise BadRequest(
            f"'{OPTIONS}' searches for the text of the last user message, and there is none.",
            param="messages",
        )
    # After a long paste, the question comes last.
    return position, " ".join(text[-_LONGEST_QUERY:].split())


def _byte_budget(body: Json, context: int) -> int:
    """Bytes for results: about half the context, or what is left of it, at 3 bytes a token."""
    used = sum(len(text.encode()) for message in body["messages"] for text in _texts(message))
    used += len(orjson.dumps(body.get("tools")))
    # Web text can be dense, so what is left is counted at 2.
    budget = min(3 * context // 2, 2 * (context - used // 3 - _RESERVED_TOKENS))
    if budget < sources.SMALLEST:
        raise BadRequest(
            f"This model's maximum context length is {context} tokens, and the messages leave no "
            f"room for search results. Shorten them, or leave out '{OPTIONS}'.",
            code="context_length_exceeded",
            param="messages",
        )
    return budget


async def _cited(
    chunks: AsyncGenerator[bytes, None], pages: Sequence[Page]
) -> AsyncGenerator[bytes, None]:
    """The same stream, with each choice's citations in its last chunk."""
    parser, said = EventParser(), defaultdict[int, list[str]](list)
    async with aclosing(chunks):
        async for chunk in chunks:
            items = parser.feed(chunk)
            events = [orjson.loads(item) for item in items if item != b"[DONE]"]
            for choice in (choice for event in events for choice in event["choices"]):
                pieces, delta = said[choice["index"]], choice["delta"]
                pieces.append(delta.get("content") or "")
                if choice.get("finish_reason"):
                    delta["annotations"] = sources.citations("".join(pieces), pages)
            yield data_events(events) + (DONE if b"[DONE]" in items else b"")
