"""Real clients and strict checks for any Drover endpoint, given only its URL."""

import json
from dataclasses import dataclass
from functools import cached_property

import anthropic
import httpx
import ollama
import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from websockets.sync.client import connect

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
OFFERS_HTTP2 = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMA"}
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


def user(text):
    return [{"role": "user", "content": text}]


def events_in(lines):
    """Each event's data, parsed, and the string "[DONE]"."""
    for line in lines:
        if line.startswith("data: "):
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line[6:])


def turn(socket, **body):
    """One request on a Responses WebSocket. Returns its response, or its error event."""
    socket.send(json.dumps({"type": "response.create"} | body))
    while (event := json.loads(socket.recv(120)))["type"] != "error":
        RESPONSE_EVENT.validate_python(event, strict=True)
        if event["type"] == "response.completed":
            return event["response"]
    return event


def error_of(response, status):
    """The reply's error, once it is known to have this status and OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert isinstance(error["code"], str)
    return error


@dataclass
class Streamed:
    """A chat or text stream that ended well, checked against the SDK's types."""

    chunks: list

    @classmethod
    def of(cls, events):
        *chunks, last = events
        assert last == "[DONE]", last
        assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1
        for chunk in chunks:
            if chunk["object"] == "text_completion":
                # The SDK's type is that of a whole reply, where the reason is never null.
                choices = [
                    c | {"finish_reason": c["finish_reason"] or "stop"} for c in chunk["choices"]
                ]
                Completion.model_validate(chunk | {"choices": choices}, strict=True)
            else:
                ChatCompletionChunk.model_validate(chunk, strict=True)
        return cls(chunks)

    def choices(self, index=0):
        return [c for chunk in self.chunks for c in chunk["choices"] if c["index"] == index]

    def text(self, index=0, field="content"):
        pieces = (c["delta"].get(field) if "delta" in c else c["text"] for c in self.choices(index))
        return "".join(filter(None, pieces))

    def finish(self, index=0):
        *others, last = (choice["finish_reason"] for choice in self.choices(index))
        assert not any(others)
        return last

    @property
    def usage(self):
        assert [chunk for chunk in self.chunks if chunk.get("usage")] == self.chunks[-1:]
        assert self.chunks[-1]["choices"] == []
        return self.chunks[-1]["usage"]


class Clients:
    def __init__(self, url, key=None, model=None):
        """`model` is put into raw requests that name none."""
        self.url, self.key, self.model = url, key, model
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(
            base_url=url, headers=headers, timeout=120, trust_env=False, verify=False
        )

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "-", max_retries=0)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=self.key or "-", max_retries=0)

    @cached_property
    def ollama(self):
        return ollama.Client(self.url, headers=dict(self.http.headers), trust_env=False)

    def as_key(self, key):
        return Clients(self.url, key, self.model)

    def socket(self, path="/v1/responses", **options):
        headers = {"authorization": f"Bearer {self.key}"} if self.key else {}
        address = self.url.replace("http", "ws", 1) + path
        return connect(address, additional_headers=headers, proxy=None, **options)

    def post(self, path, headers=None, **body):
        return self.http.post(path, json=self._named(body), headers=headers)

    def open(self, path, headers=None, **body):
        """A context manager for a streamed reply. Leaving it hangs up."""
        body = self._named(body) | {"stream": True}
        return self.http.stream("POST", path, json=body, headers=headers)

    def events(self, path, **body):
        with self.open(path, **body) as response:
            assert response.status_code == 200, response.read()
            return list(events_in(response.iter_lines()))

    def stream(self, path, **body):
        body.setdefault("stream_options", {"include_usage": True})
        return Streamed.of(self.events(path, **body))

    def whole(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        kind = ChatCompletion if path == CHAT else Completion
        return kind.model_validate(response.json(), strict=True)

    def _named(self, body):
        return ({"model": self.model} if self.model else {}) | body
