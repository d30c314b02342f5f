"""The fake engine's HTTP routes, over a Unix socket or TCP."""

import asyncio
import json
import os
import re
import signal
import time
from pathlib import Path

from tests.support.fake_model import (
    CountingModel,
    CountingReply,
    chat_prompt,
    embedding,
    text_of,
    tokenize,
)
from tests.support.fake_script import Script


class Refusal(Exception):
    def __init__(self, status, message, kind="invalid_request_error", **more):
        self.status = status
        self.body = {"error": {"code": status, "message": message, "type": kind, **more}}


class Routes:
    def __init__(self, options, argv=(), ready_at=0):
        self.options, self.argv, self.ready_at = options, argv, ready_at
        self.model = CountingModel(options)
        self.script = Script(self.model.name)

    def get(self, path):
        model = self.model
        match path:
            case "/health" | "/v1/health":
                return {"status": "ok"}
            case "/props":
                return {
                    "default_generation_settings": {"n_ctx": model.context},
                    "total_slots": len(model.slots),
                    "modalities": {"vision": "mmproj" in self.options},
                    "chat_template_caps": {"supports_tools": "fake-functions" in self.options},
                }
            case "/v1/models":
                meta = {"n_vocab": model.vocab, "n_ctx_train": model.context}
                return {"object": "list", "data": [{"id": model.name, "meta": meta}]}
            case "/slots":
                return [{"id": s.id, "is_processing": bool(s.reply)} for s in model.slots]
            case "/metrics":
                return (
                    f"llamacpp:n_decode_total {model.decodes}\n"
                    f"llamacpp:requests_processing {len(model.running)}\n"
                    f"llamacpp:requests_deferred {len(model.waiting)}\n"
                )
            case "/fake":
                cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
                facts = {"argv": self.argv, "env": dict(os.environ), "cores": cores}
                return facts | {"prompts": model.prompts}
        raise Refusal(404, "File Not Found", "not_found_error")

    def post(self, connection, path, request):
        if self.script.answers(path):
            return self.script.answer(connection, path, request)
        match path:
            case "/fake":
                return vars(self.script).update(request)
            case "/v1/chat/completions" | "/v1/completions" | "/completion":
                reply = CountingReply(self.model, connection, path, request)
                self.check_length(len(reply.words))
                return reply
            case "/apply-template":
                prompt = chat_prompt(request["messages"])[0]
                return {"prompt": prompt.strip() if "fake-trim" in self.options else prompt}
            case "/tokenize":
                text = request["content"]
                text = text.replace("</s>", " </s> ") if request.get("parse_special") else text
                return {"tokens": [tokenize(word) for word in text.split()]}
            case "/v1/embeddings" if "embeddings" in self.options:
                given = request["input"]
                texts = [text_of(t) for t in (given if isinstance(given, list) else [given])]
                vectors = [{"object": "embedding", "embedding": embedding(t)} for t in texts]
                return self.listing("data", vectors, texts)
            case "/v1/rerank" if "reranking" in self.options:
                query, texts = set(request["query"].split()), request["documents"]
                scores = [{"relevance_score": len(query & set(t.split())) * 1.0} for t in texts]
                return self.listing("results", scores, texts)
            case "/infill" | "/v1/embeddings" | "/v1/rerank":
                raise Refusal(501, "This model does not support that", "not_supported_error")
        if action := re.fullmatch(r"/slots/(\d+)\?action=(save|restore)", path):
            return self.slot_action(self.model.slots[int(action[1])], action[2], request)
        raise Refusal(404, "File Not Found", "not_found_error")

    def listing(self, key, items, texts):
        counts = [len(text.split()) for text in texts]
        self.check_length(max(counts, default=0))
        usage = {"prompt_tokens": sum(counts), "total_tokens": sum(counts)}
        items = [item | {"index": n} for n, item in enumerate(items)]
        return {"model": self.model.name, "object": "list", "usage": usage, key: items}

    def check_length(self, tokens):
        if tokens >= (limit := self.model.context):
            text = f"request ({tokens} tokens) exceeds the available context size ({limit} tokens)"
            kind = "exceed_context_size_error"
            raise Refusal(400, text, kind, n_prompt_tokens=tokens, n_ctx=limit)

    def slot_action(self, slot, action, request):
        file = Path(self.options["slot-save-path"], request["filename"])
        if action == "save":
            file.write_text(json.dumps(slot.words))
            return {"id_slot": slot.id, "n_saved": len(slot.words)}
        try:
            words = json.loads(file.read_text())
        except (OSError, ValueError):
            raise Refusal(400, "Unable to restore slot") from None
        slot.words = [] if "fake-forget" in self.options else words
        return {"id_slot": slot.id, "n_restored": len(words)}


class Connection(asyncio.Protocol):
    def __init__(self, routes):
        self.routes, self.received = routes, bytearray()
        self.reply, self.paused, self.streaming, self.keep = None, False, False, True

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, exc):
        if self.reply:
            self.reply.cancel()

    def pause_writing(self):
        self.paused = True

    def resume_writing(self):
        self.paused = False

    def data_received(self, data):
        self.received += data
        if (end := self.received.find(b"\r\n\r\n")) < 0:
            return
        head = self.received[:end].decode()
        length = re.search(r"(?i)content-length: *(\d+)", head)
        if len(self.received) < end + 4 + (int(length[1]) if length else 0):
            return
        body, self.received = self.received[end + 4 :], bytearray()
        self.keep = "connection: close" not in head.lower()
        try:
            reply = self.handle(*head.split()[:2], body)
        except Refusal as refusal:
            self.send_json(refusal.status, refusal.body)
            return
        if isinstance(reply, asyncio.Task):
            self.reply = reply
        elif isinstance(reply, CountingReply):
            self.reply = reply
            self.routes.model.submit(reply)
        else:
            self.send_json(200, reply)

    def handle(self, method, path, body):
        if time.monotonic() < self.routes.ready_at and path != "/fake":
            raise Refusal(503, "Loading model", "unavailable_error")
        if method == "GET":
            return self.routes.get(path)
        try:
            return self.routes.post(self, path, json.loads(body))
        except (LookupError, TypeError, ValueError) as error:
            raise Refusal(400, f"bad request: {error!r}") from None

    def send_json(self, status, value):
        body = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        head = f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\n"
        self.transport.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        self.finish()

    def send_events(self, events, last=False, status=200):
        data = b"%x\r\n%s\r\n" % (len(events), events) if events else b""
        if not self.streaming:
            self.streaming = True
            head = b"HTTP/1.1 %d OK\r\nContent-Type: text/event-stream\r\n" % status
            data = head + b"Transfer-Encoding: chunked\r\n\r\n" + data
        self.transport.write(data + b"0\r\n\r\n" if last else data)
        if last:
            self.finish()

    def finish(self):
        self.reply, self.streaming = None, False
        if not self.keep:
            self.transport.close()


def serve(options, argv, ready_at):
    loop = asyncio.new_event_loop()
    routes = Routes(options, argv, ready_at)
    signal.signal(signal.SIGUSR1, lambda *_: setattr(routes.model, "holding", False))
    host = options.get("host", "127.0.0.1")
    if host.endswith(".sock"):
        listening = loop.create_unix_server(lambda: Connection(routes), host, backlog=1024)
    else:
        port = int(options.get("port", 8080))
        listening = loop.create_server(lambda: Connection(routes), host, port, backlog=1024)
    loop.run_until_complete(listening)
    loop.run_forever()
