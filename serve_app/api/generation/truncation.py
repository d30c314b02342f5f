"""Cuts embedding inputs and rerank documents to a number of the model's own tokens."""

from dataclasses import dataclass, field

from serve_app.api.body import Json
from serve_app.api.request.stages import AdmittedRequest, EngineRequest

# No text has tokens this long on average, so what lies beyond need not be tokenised.
_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True, slots=True)
class Cut:
    to_fit: bool = False
    """Whether a text that the model can't hold is cut. Otherwise it is refused."""
    most_tokens: int | None = None
    keep_end: bool = False


@dataclass
class Cutter:
    request: AdmittedRequest
    body: Json
    """The engine's request, with `input`, or with `query` and `documents`."""
    cut: Cut
    _known: dict[tuple[str, bool], list[int]] = field(default_factory=dict)

    async def as_asked(self) -> Json:
        return await self.within(self.request.facts.context) if self.cut.most_tokens else self.body

    async def within(self, context: int) -> Json:
        """The body, with each text and its special tokens cut to `context`."""
        if "input" in self.body:
            room = min(context, self.cut.most_tokens or context)
            return self.body | {"input": [await self._input(t, room) for t in self.body["input"]]}
        query = await self._text(self.body["query"], context // 2)
        # A pair has one more separator than a single text.
        room = context - len(await self._tokens(query, special=True)) - 1
        room = min(room, self.cut.most_tokens or room)
        documents = [await self._text(text, room) for text in self.body["documents"]]
        return self.body | {"query": query, "documents": documents}

    async def _input(self, text: str, room: int) -> str | list[int]:
        marks = await self._tokens("", special=True)
        room -= len(marks)
        if not await self._exceeds(text, room):
            return text
        # The engine adds no special tokens to an array, and pooling depends on them.
        around = zip(marks, await self._tokens("a", special=True), strict=False)
        opening = next((n for n, (mark, token) in enumerate(around) if mark != token), len(marks))
        return marks[:opening] + await self._kept(text, room) + marks[opening:]

    async def _text(self, text: str, room: int) -> str:
        if not await self._exceeds(text, room):
            return text
        call = EngineRequest("/detokenize", {"tokens": await self._kept(text, room)}, 0)
        return str((await self.request.fetch(call))["content"])

    async def _exceeds(self, text: str, room: int) -> bool:
        if len(text) > self._longest:
            return True
        return len(text.encode()) >= room and len(await self._tokens(text)) > room

    async def _kept(self, text: str, room: int) -> list[int]:
        tokens, room = await self._tokens(text), max(1, room)
        return tokens[-room:] if self.cut.keep_end else tokens[:room]

    async def _tokens(self, text: str, *, special: bool = False) -> list[int]:
        text = text[-self._longest :] if self.cut.keep_end else text[: self._longest]
        if (text, special) not in self._known:
            call = EngineRequest("/tokenize", {"content": text, "add_special": special}, 0)
            self._known[text, special] = (await self.request.fetch(call))["tokens"]
        return self._known[text, special]

    @property
    def _longest(self) -> int:
        return self.request.facts.context * _CHARACTERS_PER_TOKEN
