"""Has a long prompt read as growing prefixes, since streams get one token for each batch.

A prefix that is shorter than what a slot holds would cut that slot's cache. So the pieces begin
after text that no cache can hold, or where the engine has said that it is.
"""

import itertools
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import orjson

from serve_app.engine.calls import Call, json_object
from serve_app.engine.options.arguments import value_of
from serve_app.engine.options.plan import Plan
from serve_app.engine.process.client import Client, Exchange
from serve_app.engine.scheduling.policy import SMALLEST_PIECE, piece_end
from serve_app.engine.scheduling.scheduled_call import ScheduledCall
from serve_app.engine.scheduling.seen_text import NewText, SeenText, texts_of
from serve_app.errors import EngineLost

_CHAT, _TEXT = "/v1/chat/completions", "/v1/completions"
_NATIVE = "/completion"
"""With a projector, only this route takes a prompt of tokens."""
_PROGRESS = re.compile(rb'"prompt_progress": ?(\{[^}]*\})')
_FEW_CHARACTERS = 4 * SMALLEST_PIECE
"""With less that is new, as in most follow-ups, a prompt is not even tokenized."""
_numbers = itertools.count(1)


def can_cut(plan: Plan, call: Call, request: Mapping[str, Any]) -> bool:
    """Whether the prompt is plain tokens, which a slot would hold in the same way for a piece."""
    if not (call.streamed and call.rereads and request.get("return_progress")):
        return False
    # Reuse by shifting needs the whole prompt, and a piece would cut off what it could have kept.
    shifts = request.get("n_cache_reuse") or value_of(plan.config.engine_args, "--cache-reuse")
    if shifts or request.get("lora") or plan.config.profile == "throughput":
        return False
    if call.path != _CHAT:
        return call.path in (_TEXT, _NATIVE) and isinstance(request.get("prompt"), str | list)
    with suppress(LookupError, TypeError, AttributeError):
        lists = (m["content"] for m in request["messages"] if isinstance(m.get("content"), list))
        return all(part["type"] == "text" for parts in lists for part in parts)
    return False


class Pieces:
    """Those of one call's prompt."""

    def __init__(
        self, request: Mapping[str, Any], scheduled: ScheduledCall, seen: SeenText, context: int
    ) -> None:
        self.request = request
        self._scheduled, self._seen = scheduled, seen
        self._context = context
        self._number, self._texts = next(_numbers), texts_of(request)
        self._new: NewText | None = None
        """As of the last time that anything was sent."""
        self._rendered = ""
        self._tokens: list[int] = []

    def remember(self) -> None:
        """Call it before anything is sent, so that other calls do not cut what this one reads."""
        self._seen.remember(self._texts, self._number)
        if not self._scheduled.cached_between:
            self._new = self._seen.first_new(self._texts, self._number)

    async def read(
        self, client: Client, whole: Exchange, send: Callable[[Call], Awaitable[Exchange]]
    ) -> None:
        """Returns when the prompt should be sent on `whole`, or when that has ended."""
        scheduled, size = self._scheduled, 0
        while scheduled.needs_pieces() and not whole.ended:
            start = await self._start(client)
            size = scheduled.next_piece(size)
            if start is None or not (end := piece_end(start, size, len(self._tokens))):
                return
            body = {"prompt": self._tokens[:end], "n_predict": 0, "return_progress": True}
            piece = Call(
                _NATIVE, orjson.dumps(body | {"stream": True}), streamed=True, rereads=True
            )
            with closing(await send(piece)) as exchange:
                await self._follow(exchange, whole)
            await scheduled.give_way()

    async def _start(self, client: Client) -> int | None:
        """The most tokens of the prompt that the engine may have cached, if that is known."""
        least, most = self._scheduled.cached_between or (0, 0)
        before, self._new = self._new, self._seen.first_new(self._texts, self._number)
        # Since the last piece, another call with the same beginning may have read further.
        reported = self._scheduled.cached_between and before == self._new
        if not reported and self._new_characters() < _FEW_CHARACTERS:
            return None
        if not (self._tokens or await self._tokenize(client)):
            self._scheduled.cuttable = False
            return None
        if least < most:
            most = await _held_by_a_slot(client, least, most)
        if reported or not self._new:
            return most
        # The last place is the safe one, if the text is also part of another message.
        if (at := self._rendered.rfind(self._new.text)) < 0:
            return None
        known = await _tokens_of(client, self._rendered[: at + self._new.end])
        return max(most, len(known)) if known else None

    def _new_characters(self) -> int:
        if not self._new:
            return 0
        return sum(map(len, self._texts[self._texts.index(self._new.text) :])) - self._new.end

    async def _tokenize(self, client: Client) -> bool:
        prompt = self.request.get("prompt")
        if "messages" in self.request:
            reply = (await client.fetch("/apply-template", self.request))[1]
            prompt = self._rendered = json_object(reply).get("prompt", "")
        tokens = await _tokens_of(client, prompt) if prompt and isinstance(prompt, str) else prompt
        # The engine refuses a prompt that is too long at once, but would read its pieces.
        fits = isinstance(tokens, list) and SMALLEST_PIECE < len(tokens) < self._context
        if fits and tokens and all(isinstance(token, int) for token in tokens):
            self._tokens = tokens
        return bool(self._tokens)

    async def _follow(self, piece: Exchange, whole: Exchange) -> None:
        scheduled, began = self._scheduled, time.monotonic()
        reply, read, hung_up = b"", 0, False
        try:
            async for data in piece:
                reply += data
                *_, last = None, *_PROGRESS.finditer(reply)
                if last:
                    reply, progress = reply[last.end() :], orjson.loads(last[1])
                    read = progress["processed"] - progress["cache"]
                    hung_up |= scheduled.note_piece(piece, progress, len(self._tokens))
                    if whole.tail is not None:
                        whole.tail = last[0]  # It tells the slot's manager what the slot holds.
        except EngineLost:
            if piece.error or not hung_up:
                raise
        if not hung_up:
            scheduled.note_piece_end(read, time.monotonic() - began)


async def _tokens_of(client: Client, text: str) -> list[int]:
    reply = (await client.fetch("/tokenize", {"content": text, "add_special": True}))[1]
    tokens: list[int] = json_object(reply).get("tokens", [])
    return tokens


async def _held_by_a_slot(client: Client, least: int, most: int) -> int:
    """How far the engine went on after a hang-up. Older builds do not say."""
    with suppress(ValueError, TypeError, AttributeError):
        slots = orjson.loads((await client.fetch("/slots"))[1])
        sizes: list[int] = [slot.get("n_prompt_tokens", -1) for slot in slots]
        return max((size for size in sizes if least <= size <= most), default=most)
    return most
