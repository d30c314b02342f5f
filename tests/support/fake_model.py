"""The fake engine's model: a word is a token, and it counts: "t0 t1 t2 ".

A prompt or assistant prefill that ends in such a token is continued from the next number. With
no token limit it stops after t15. As with the real engine, a whole reply repeats the prefill
and a stream does not.
"""

import asyncio
import math
import os
import re
import sys
import time
import zlib

from tests.support.fake_wire import Wire, event, timings

NATURAL_END = 16
VOCAB = 32000
BATCH = 512
WORDS = {}
"""Those that have been tokenized, so that a prompt of their tokens shares a cache with its text."""


def token_id(word):
    return zlib.crc32(word.encode()) % VOCAB


def tokenize(word):
    number = token_id(word)
    while WORDS.setdefault(number, word) != word:
        number = (number + 1) % VOCAB
    return number


def embedding(text):
    vector = [token_id(f"{n} {text}") - VOCAB / 2 for n in range(16)]
    return [value / math.hypot(*vector) for value in vector]


def shared_start(one, other):
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _word(token):
    return WORDS.get(token, str(token)) if isinstance(token, int) else str(token)


def text_of(content):
    if isinstance(content, list):
        return " ".join(p.get("text", "") if isinstance(p, dict) else _word(p) for p in content)
    return content or ""


def chat_prompt(messages):
    """The prompt, and the assistant's prefill with which it ends."""
    *earlier, last = messages
    prefill = text_of(last.get("content")) if last["role"] == "assistant" else ""
    turns = earlier if last["role"] == "assistant" else messages
    said = "".join(f"<{m['role']}> {text_of(m.get('content'))} " for m in turns)
    return f"{said}<assistant> {prefill}", prefill


def token_limit(request):
    limits = (request.get(key) for key in ("n_predict", "max_completion_tokens", "max_tokens"))
    return next((n for n in limits if n is not None and n >= 0), None)


class CountingReply:
    """One generation. `step` does the work that is due."""

    def __init__(self, model, connection, path, request):
        self.model, self.connection, self.request = model, connection, request
        self.wire, self.prefill = Wire(path, request, model.name, model.pad), ""
        if self.wire.chat:
            self.prompt, self.prefill = chat_prompt(request["messages"])
        else:
            self.prompt = text_of(request["prompt"])
        self.words = self.prompt.split()
        ending = re.search(r"t(\d+) $", self.prompt[-20:])
        self.first = int(ending[1]) + 1 if ending else 0
        limit = token_limit(request)
        wanted = max(0, NATURAL_END - self.first) if limit is None else limit
        self.count = min(wanted, model.context - len(self.words))
        self.finish = "stop" if limit is None and self.count == wanted else "length"
        self.fault = dict(re.findall(r"FAKE:(\w+)(?:=([\d.]+))?", self.prompt))
        self.slot, self.done, self.cached, self.reading = None, 0, 0, True

    def begin(self, slot):
        self.slot, self.began = slot, time.monotonic()
        shared = shared_start(slot.words, self.words)
        self.cached = max(0, min(shared, len(self.words) - 1))
        self.prompt_s = (len(self.words) - self.cached) / self.model.prompt_tps
        self.read, self.read_until = self.cached, self.began
        slot.words = self.words
        self._report_progress()
        self.event = self.wire.token("content", "@@").replace(b"%", b"%%").replace(b"@@", b"t%d ")
        if "stall" in self.fault:
            self.model.stalled = True
        if "flood" in self.fault:
            sys.stderr.write(("E " + "flood " * 20 + "\n") * 170_000)
        while time.monotonic() - self.began < float(self.fault.get("burn", 0)):
            pass

    def step(self, now):
        if self.reading and not self._read_on(now):
            return
        model, elapsed = self.model, max(0, now - self.began - self.prompt_s)
        if self.connection.paused:
            return
        due = min(self.count, self.done + 256)
        if model.tps:
            due = min(due, int(elapsed * model.tps) + 1)
        if "hold" in self.fault and model.holding and due > 8:
            due, self.began = 8, now - self.prompt_s - 8 / (model.tps or math.inf)
        breaks = bool(self.fault) and bool(self.fault.keys() & {"crash", "error"})
        if breaks:
            due = min(due, 3)
        if due == self.done < self.count:
            return
        model.decodes += due - self.done
        if self.wire.stream:
            numbers = range(self.first + self.done, self.first + due)
            opening = [] if self.done else self.wire.opening()
            self.connection.send_events(b"".join(opening + [self.event % n for n in numbers]))
        self.done = due
        if breaks and due == min(3, self.count):
            self._break()
        elif due == self.count:
            self._end()

    def _read_on(self, now):
        """Prompts are read a batch at a time, and in the order of their slots."""
        model = self.model
        if model.prompt_tps < math.inf:
            if any(slot.reply and slot.reply.reading for slot in model.slots[: self.slot.id]):
                self.began += now - self.read_until
                self.read_until = now
                return False
            while size := min(model.batch, len(self.words) - self.read):
                if self.read_until + size / model.prompt_tps > now:
                    return False
                self.read, self.read_until = (
                    self.read + size,
                    self.read_until + size / model.prompt_tps,
                )
                model.decodes += 1
                self._report_progress()
        self.read, self.reading = len(self.words), False
        return True

    def _report_progress(self):
        if self.wire.stream and self.request.get("return_progress"):
            self.connection.send_events(self.wire.progress(len(self.words), self.cached, self.read))

    def cancel(self):
        self.model.drop(self)

    def text(self):
        return "".join(f"t{n} " for n in range(self.first, self.first + self.done))

    def _break(self):
        if "crash" in self.fault:
            os.write(2, b"fake.cpp:1: GGML_ASSERT(!crash) failed\n")
            os._exit(134)
        error = {"error": {"code": 500, "message": "Compute error.", "type": "server_error"}}
        self.model.drop(self)
        if self.wire.stream:
            self.connection.send_events(event(error), last=True)
        else:
            self.connection.send_json(500, error)

    def _end(self):
        writing_s = time.monotonic() - self.began - self.prompt_s
        counts = len(self.words), self.cached, self.done
        end = self.finish, timings(*counts, self.prompt_s, self.model.prompt_tps, writing_s)
        self.model.drop(self)
        if self.wire.stream:
            self.connection.send_events(b"".join(self.wire.ending(*end)), last=True)
        else:
            message = {"content": self.prefill + self.text()}
            self.connection.send_json(200, self.wire.whole(message, *end))


class Slot:
    def __init__(self, number):
        self.id, self.words, self.reply, self.used = number, [], None, 0.0


class CountingModel:
    def __init__(self, options):
        self.name, self.vocab = options.get("alias", "fake"), VOCAB
        self.slots = [Slot(n) for n in range(int(options.get("parallel", 4)))]
        share = int(options.get("ctx-size", 4096 * len(self.slots))) // len(self.slots)
        self.context = min(share, int(options.get("fake-trained", share)))
        self.batch = int(options.get("batch-size", BATCH))
        self.tps = float(options.get("fake-tps", 0))
        self.prompt_tps = float(options.get("fake-prompt-tps", math.inf))
        self.pad = int(options.get("fake-pad", 0))
        self.waiting, self.running, self.prompts = [], {}, []
        self.decodes, self.stalled, self.ticking, self.holding = 0, False, False, True

    def submit(self, reply):
        self.waiting.append(reply)
        self._launch()

    def drop(self, reply):
        if reply in self.waiting:
            self.waiting.remove(reply)
        elif self.running.pop(reply, None):
            reply.slot.words = reply.words[: reply.read] + reply.text().split()
            reply.slot.reply, reply.slot.used = None, time.monotonic()
            asyncio.get_running_loop().call_soon(self._launch)

    def _launch(self):
        for reply in list(self.waiting):
            if len(self.running) == len(self.slots):
                break
            if slot := self._slot_for(reply):
                self.waiting.remove(reply)
                self.prompts = [*self.prompts[-199:], reply.prompt[:200]]
                slot.reply, self.running[reply] = reply, True
                reply.begin(slot)
                if not self.stalled:
                    reply.step(time.monotonic())
        self._keep_ticking()

    def _slot_for(self, reply):
        wanted = reply.request.get("id_slot", -1)
        free = [slot for slot in self.slots if not slot.reply and wanted in (-1, slot.id)]

        def rank(slot):
            if slot.words[:2] != reply.words[:2]:
                return 0, slot.used
            shared = shared_start(slot.words, reply.words)
            return (-shared if shared > len(reply.words) / 10 else 0), slot.used

        return min(free, key=rank, default=None)

    def _keep_ticking(self, spent=0.0):
        # One timer for all streams; when it runs late, each gets its tokens in one write.
        if self.running and not self.ticking and not self.stalled:
            self.ticking = True
            pause = min(0.01, 1 / self.tps) if self.tps else 0.001
            asyncio.get_running_loop().call_later(max(0.001, pause - spent), self._tick)

    def _tick(self):
        self.ticking, now = False, time.monotonic()
        for reply in [] if self.stalled else list(self.running):
            reply.step(now)
        self._keep_ticking(time.monotonic() - now)
