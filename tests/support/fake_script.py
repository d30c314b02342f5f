"""What the fake engine says in place of counting, once a test has given it a script."""

import asyncio
from dataclasses import dataclass

from tests.support.fake_model import text_of, token_limit
from tests.support.fake_wire import Wire, event, timings

STREAM = {"stream": True, "stream_options": {"include_usage": True}, "timings_per_token": True}


@dataclass
class Cut:
    """Hang up after this many bytes, or whole events. `quietly` just ends the stream."""

    after: int
    events: bool = False
    quietly: bool = False


@dataclass
class Raw:
    """Answer with exactly this. At a chunk that is None, wait until the call is released."""

    status: int
    chunks: object


class Script:
    def __init__(self, name):
        self.name, self.prompt_tokens, self.cached_tokens = name, 1, 0
        # Pairs of a delta's field and its value. An empty one was held back by the engine.
        self.tokens = []
        # For each next call: a Cut, a Raw, or other tokens. After that, calls get `tokens`.
        self.plan = []
        # Paths that get the fake's own answer, whatever the plan.
        self.unplanned = ()
        # While `hold` is set, a call waits until its number is in `released`.
        self.hold, self.released, self._calls, self._prompts = False, [], 0, set()

    def answers(self, path):
        planned = self.plan and not path.startswith(("/fake", "/slots", *self.unplanned))
        return planned or (self.tokens and path.endswith(("completions", "completion", "infill")))

    def answer(self, connection, path, request):
        step = self.plan.pop(0) if self.plan else None
        if isinstance(step, dict):  # It came as JSON.
            step = (Raw if "status" in step else Cut)(**step)
        pieces = self.recite(path, request, step if isinstance(step, list) else None)
        if cut := isinstance(step, Cut):
            pieces = pieces[: step.after] if step.events else [b"".join(pieces)[: step.after]]
        reply = step if isinstance(step, Raw) else Raw(200, pieces)
        number, self._calls = self._calls, self._calls + 1
        return asyncio.create_task(self._play(connection, number, reply, cut and not step.quietly))

    def recite(self, path, request=STREAM, tokens=None):
        """The pieces of the reply, from where the request's prefill leaves off."""
        wire, tokens = Wire(path, request, self.name), tokens or self.tokens
        said, limit = self._already_said(request, tokens), token_limit(request)
        rest = tokens[said:][:limit]
        counts = self.prompt_tokens + said, 0 if said else self.cached_tokens
        ended = "tool_calls" if "tool_calls" in dict(rest) else "stop"
        end = "length" if len(rest) == limit else ended, timings(*counts, len(rest))
        sent = [(n, token) for n, token in enumerate(rest, 1) if token[1] or not wire.chat]
        echo = _texts(tokens[:said]).items() if wire.chat and request.get("echo") else ()
        events = [wire.token(field, text) for field, text in sorted(echo, reverse=True) if text]
        events += [wire.token(*token, timings(*counts, n)) for n, token in sent]
        # Some builds begin a stream with `null`.
        return [event(None), *wire.opening(), *events, *wire.ending(*end)]

    def _already_said(self, request, tokens):
        """Only an exact prefill, or an earlier prompt extended exactly, is continued."""
        starts = [_texts(tokens[:count]) for count in range(len(tokens) + 1)]
        if "messages" in request:
            last = request["messages"][-1]
            said = {field: text_of(last.get(field)) for field in starts[0]}
            return starts.index(said) if last["role"] == "assistant" and said in starts else 0
        prompt = "".join(map(str, request.get("prompt", "")))
        for count, text in enumerate(start["content"] for start in starts):
            if text and prompt.endswith(text) and prompt.removesuffix(text) in self._prompts:
                return count
        self._prompts.add(prompt)
        return 0

    async def _play(self, connection, number, reply, lost):
        while self.hold and number not in self.released:
            await asyncio.sleep(0.002)
        connection.send_events(b"", status=reply.status)
        for chunk in reply.chunks:
            while connection.paused or (chunk is None and number not in self.released):
                await asyncio.sleep(0.002)
            connection.send_events(chunk.encode() if isinstance(chunk, str) else chunk)
            # A reader on this loop then gets the reply in many parts, as from a real engine.
            await asyncio.sleep(0)
        connection.transport.close() if lost else connection.send_events(b"", last=True)


def _texts(tokens):
    fields = "content", "reasoning_content"
    return {field: "".join(text for kind, text in tokens if kind == field) for field in fields}
