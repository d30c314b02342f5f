"""A back end whose engine recites a script, and that can be cut off, held up or made to fail."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from serve_app.api.backend import ModelInfo, Reply
from serve_app.config.model import ModelConfig
from serve_app.engine.calls import Facts, Head
from serve_app.errors import EngineLost

PROMPT_TOKENS = 11
CACHED_TOKENS = 4
# An empty token is one that the engine held back, and merged into the next.
TOKENS = [" ", "ha", " ha", " ha", "\n\n", "", "", "😀", ' "x\\', "", " the end", " "]
TEXT = "".join(TOKENS)


def model(name="m", *, state="ready", replicas=1, facts=None, task="generate", **settings):
    config = ModelConfig.parse({"source": "/secret/m.gguf"} | settings)
    known = Facts(task, 4096, config.slots, 1000, "b1", **(facts or {}))
    return ModelInfo(name, config, state, replicas=replicas, facts=known)


@dataclass
class Cut:
    """Lose the engine after this many bytes, or whole events. `quietly` just ends the stream."""

    after: int
    events: bool = False
    quietly: bool = False


@dataclass
class Raw:
    """Answer with exactly this."""

    status: int
    chunks: object


class ScriptedBackend:
    def __init__(self, *models):
        self.listed = list(models or [model()])
        self.ingresses = 1
        self.script = [("content", token) for token in TOKENS]
        self.plan = []
        """What happens to each next call: an error, a Cut or a Raw. Then calls go well."""
        self.calls, self.avoided, self.woken = [], [], []
        self.running = 0
        self.takes_at_once = False
        self.hold = False
        self.released = set()
        """While `hold` is set, the numbers of the calls that may go on."""

    def bodies(self):
        return [json.loads(call.body) for call in self.calls]

    def resize(self, replicas):
        self.listed = [replace(each, replicas=replicas) for each in self.listed]

    def models(self):
        return self.listed

    def peers(self):
        return self.ingresses

    async def facts(self, name, timeout_s):
        self.woken.append((name, timeout_s))
        if self.plan and isinstance(self.plan[0], Exception):
            raise self.plan.pop(0)
        return model().facts

    @asynccontextmanager
    async def call(self, name, call, avoid, taken):
        number = len(self.calls)
        self.calls.append(call)
        self.avoided.append(avoid)
        step = self.plan.pop(0) if self.plan else None
        self.running += 1
        try:
            if self.takes_at_once:
                taken(f"r{number}")
            while self.hold and number not in self.released:
                await asyncio.sleep(0.002)
            if isinstance(step, Exception):
                raise step
            if not isinstance(step, Raw):
                step = Raw(200, _cut(self.recite(call.path, json.loads(call.body)), step))
            yield Reply(Head(step.status, 0.25), f"r{number}", _each(step.chunks))
        finally:
            self.running -= 1

    def recite(self, path, body):
        """The pieces of the reply, as llama-server writes them."""
        done = self._already_said(body)
        rest = self.script[done:][: body.get("max_tokens")]
        reason = "length" if len(rest) == body.get("max_tokens") else "stop"
        cached = CACHED_TOKENS if not done else 0

        def timings(count):
            prompt_n = PROMPT_TOKENS + done - cached
            return {"timings": {"cache_n": cached, "prompt_n": prompt_n, "predicted_n": count}}

        usage = {
            "prompt_tokens": PROMPT_TOKENS + done,
            "completion_tokens": len(rest),
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        shape = {"/v1/chat/completions": _chat, "/v1/completions": _text}.get(path, _native)
        events = [
            {"id": f"engine-{done}", "model": "/secret/m.gguf"} | event
            if "choices" in event or event["stop"]
            else event
            for event in shape(body, rest, reason, usage, timings)
        ]
        if not body.get("stream"):
            return [json.dumps(events[-1]).encode()]
        lines = [json.dumps(event, ensure_ascii=False) for event in [None, *events]]
        return [f"data: {line}\n\n".encode() for line in lines] + [b"data: [DONE]\n\n"]

    def _already_said(self, body):
        """How many tokens of the script the prompt ends with. Anything else is a broken prompt."""
        if "messages" in body:
            last = body["messages"][-1]
            said = {k: last.get(k, "") for k in ("content", "reasoning_content")}
            if last["role"] != "assistant":
                return 0
        else:
            prompt = body.get("prompt", "")
            text = prompt if isinstance(prompt, str) else prompt[-1]
            said = {"content": text.removeprefix("go") if isinstance(text, str) else ""}
        for count in range(len(self.script) + 1):
            start = self.script[:count]
            if all("".join(t for k, t in start if k == kind) == said[kind] for kind in said):
                return count
        assert len(self.calls) == 1, f"this does not continue the script: {said}"
        return 0


def _scores(body, text):
    entry = {"id": 1, "token": text, "bytes": list(text.encode()), "logprob": -0.5}
    wanted = body.get("n_probs") or body.get("logprobs")
    return {"content": [entry | {"top_logprobs": [entry]}]} if wanted else None


def _chat(body, tokens, reason, usage, timings):
    def choice(delta, finish=None, **more):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish, **more}]}

    if not body.get("stream"):
        message = {kind: "".join(t for k, t in tokens if k == kind) for kind, _ in tokens}
        whole = {"index": 0, "message": message, "finish_reason": reason}
        yield {"choices": [whole], "usage": usage} | timings(len(tokens))
        return
    yield choice({"role": "assistant", "content": None})
    for count, (kind, text) in enumerate(tokens, 1):
        if text:
            scores = {"logprobs": _scores(body, text)} if body.get("logprobs") else {}
            yield choice({kind: text}, **scores) | timings(count)
    yield choice({}, reason)
    yield {"choices": [], "usage": usage} | timings(len(tokens))


def _text(body, tokens, reason, usage, timings):
    for count, (_, text) in enumerate(tokens, 1):
        choice = {"index": 0, "text": text, "logprobs": _scores(body, text), "finish_reason": None}
        yield {"choices": [choice]} | timings(count)
    text = "" if body.get("stream") else "".join(text for _, text in tokens)
    last = {"index": 0, "text": text, "logprobs": None, "finish_reason": reason}
    yield {"choices": [last], "usage": usage} | timings(len(tokens))


def _native(body, tokens, reason, usage, timings):
    def counts(count):
        evaluated = usage["prompt_tokens"]
        return {"tokens_predicted": count, "tokens_evaluated": evaluated} | timings(count)

    for count, (_, text) in enumerate(tokens, 1):
        yield {"index": 0, "content": text, "stop": False} | counts(count)
    text = "" if body.get("stream") else "".join(text for _, text in tokens)
    kind = "limit" if reason == "length" else "eos"
    yield {"index": 0, "content": text, "stop": True, "stop_type": kind} | counts(len(tokens))


def _cut(pieces, cut):
    if cut is None:
        yield from pieces
        return
    yield from pieces[: cut.after] if cut.events else [b"".join(pieces)[: cut.after]]
    if not cut.quietly:
        raise EngineLost("the engine exited with code -9")


async def _each(chunks):
    if hasattr(chunks, "__aiter__"):
        async for chunk in chunks:
            yield chunk
    else:
        for chunk in chunks:
            yield chunk
