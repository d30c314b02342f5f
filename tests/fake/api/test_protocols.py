"""A protocol that Drover does not ship, added as docs/architecture.md says."""

import json

import pytest

from serve_app.api.app import PROTOCOLS
from serve_app.api.generation.chat_request import ChatRequest
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocol import ApiProtocol, InfoRoute, Parsed, Renderer, Route, generating
from tests.support.api_clients import user
from tests.support.fake_script import Cut, Raw
from tests.support.local_api import SCRIPT, TOKENS


def render_error(error):
    return {"problem": error.code}


def lines(*objects):
    return b"".join(json.dumps(each).encode() + b"\n" for each in objects)


class LineRenderer(Renderer):
    media_type, keep_alive = "application/x-ndjson", b""

    def __init__(self, generation):
        self._generation = generation

    def reply(self, events):
        return {"said": "".join(event["delta"].get("content", "") for event in events)}

    def stream(self, events):
        return lines(self.reply(events))

    def stream_end(self):
        return lines({"tokens": self._generation.usage()["completion_tokens"]})

    def stream_error(self, error):
        return lines(render_error(error))


def parse(fields, config):
    chat = ChatRequest.parse(Fields({"messages": user(fields.text("say", None))}), config)
    return Parsed(chat.prepare, LineRenderer, fields.flag("stream"))


PROTOCOL = ApiProtocol(
    routes=(
        Route("/lines/say", generating(parse)),
        InfoRoute("/lines/models", lambda catalog: {"names": [m.name for m in catalog.visible()]}),
    ),
    render_error=render_error,
    prefix="/lines/",
)


@pytest.fixture
def api(serve, monkeypatch):
    monkeypatch.setenv("DROVER_API_KEYS", "secret")
    return serve(protocols=[*PROTOCOLS, PROTOCOL], key="secret")


def test_it_gets_failover_and_records_for_whole_replies_and_streams(api):
    api.backend.script.plan = [Cut(4, events=True)]
    assert api.post("/lines/say", say="go").json() == {"said": SCRIPT}

    api.backend.script.plan = [Cut(4, events=True)]
    response = api.post("/lines/say", say="go", stream=True)
    *pieces, last = map(json.loads, response.text.splitlines())
    assert ("".join(piece["said"] for piece in pieces), last) == (SCRIPT, {"tokens": len(TOKENS)})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert (api.record(response).route, api.record(response).failovers) == ("/lines/say", 1)


def test_every_error_has_its_shape(api):
    assert api.post("/lines/say").json() == {"problem": "invalid_request"}
    assert api.post("/lines/other").json() == {"problem": "not_found"}
    assert api.http.get("/lines/models").json() == {"names": ["m"]}
    refused = api.http.get("/lines/models", headers={"authorization": "Bearer other"})
    assert refused.json() == {"problem": "invalid_api_key"}

    failure = b'data: {"error":{"code":500,"message":"Compute error."}}\n\n'
    api.backend.script.plan = [
        Raw(200, [*api.backend.script.recite("/v1/chat/completions")[:4], failure])
    ]
    response = api.post("/lines/say", say="go", stream=True)
    assert json.loads(response.text.splitlines()[-1]) == {"problem": "engine_error"}
