import socket
import threading
from dataclasses import replace

import pytest

from serve_app.api.access import keys
from serve_app.api.app import create_app
from serve_app.config.ingress import IngressConfig
from serve_app.errors import ConfigError
from tests.support.api_clients import CHAT, error_of, user
from tests.support.local_api import FakeBackend, model
from tests.support.waiting import soon

KEYS = """\
keys:
  - {name: ann, key: sk-ann}
  - {name: bob, key: sk-bob, models: [small], requests_per_minute: 4}
"""


def ask(api, key, **body):
    return api.post(CHAT, {"authorization": f"Bearer {key}"}, messages=user("go"), **body)


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "RELOAD_S", 0)
    monkeypatch.setattr(keys, "PATIENCE_S", 10)
    path = tmp_path / "keys.yaml"
    path.write_text(KEYS)
    return path


def test_keys_guard_everything_but_health(serve, monkeypatch):
    monkeypatch.setenv("DROVER_API_KEYS", " one, two:x ,")
    api = serve()
    for route in ("/v1/models", "/v1/models/m", "/v1/responses/x"):
        assert error_of(api.http.get(route), 401)["code"] == "invalid_api_key"
    for wrong in ("on", "one,two:x", "two", "ONE"):
        assert ask(api, wrong).headers["www-authenticate"] == "Bearer"
    assert not api.backend.calls
    assert [api.http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    assert [api.record(ask(api, key)).key for key in ("one", "two:x")] == ["env-1", "env-2"]
    first, second = (call.tenant for call in api.backend.calls)
    assert first != second
    assert "one" not in first
    message = {"messages": user("go"), "max_tokens": 1}
    assert api.post("/v1/messages", {"x-api-key": "one"}, **message).status_code == 200
    assert api.post("/v1/messages", **message).json()["error"]["type"] == "authentication_error"


def test_the_key_is_checked_before_the_body_arrives(serve, monkeypatch):
    monkeypatch.setenv("DROVER_API_KEYS", "one")
    api = serve(replace(model(), facts=None))
    with socket.create_connection(("127.0.0.1", api.http.base_url.port), 10) as connection:
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n".encode()
        )
        assert connection.recv(99).startswith(b"HTTP/1.1 401")
    assert not api.backend.woken


def test_a_key_sees_and_uses_only_its_models(serve, key_file):
    api = serve(
        model(), model("other", aliases=["small"]), api_keys_file=str(key_file), key="sk-bob"
    )
    assert [each.id for each in api.openai.models.list()] == ["other"]
    assert error_of(ask(api, "sk-bob"), 403)["code"] == "model_not_allowed"
    assert error_of(api.http.get("/v1/models/m"), 403)
    assert error_of(ask(api, "sk-bob", model="no"), 404)["message"].endswith("are: other.")
    assert ask(api, "sk-bob", model="other").status_code == 200


@pytest.mark.parametrize(("ingresses", "share"), [(1, 4), (2, 2)])
def test_the_request_rate_is_shared_among_ingresses(serve, key_file, ingresses, share):
    api = serve(model("small"), model="small", api_keys_file=str(key_file))
    api.backend.ingresses = ingresses
    assert [ask(api, "sk-bob").status_code for _ in range(share)] == [200] * share
    refused = ask(api, "sk-bob")
    assert error_of(refused, 429)["code"] == "rate_limit_exceeded"
    assert 1 < int(refused.headers["retry-after"]) <= 60 / share
    assert ask(api, "sk-ann").status_code == 200


@pytest.mark.parametrize("damage", ["", "keys: [", "keys: []", None])
def test_the_file_reloads_and_fails_closed(serve, key_file, damage, caplog):
    api = serve(api_keys_file=str(key_file))
    key_file.write_text(KEYS.replace("sk-ann", "sk-newer"))
    assert [ask(api, key).status_code for key in ("sk-ann", "sk-newer")] == [401, 200]
    key_file.unlink() if damage is None else key_file.write_text(damage)
    assert "key file" in error_of(ask(api, "sk-newer"), 401)["message"]
    assert api.post(CHAT, messages=user("go")).status_code == 401
    assert caplog.text.count("Refusing every key") == 1
    key_file.write_text(KEYS)
    assert ask(api, "sk-ann").status_code == 200


def test_a_stalled_key_file_blocks_nothing_and_then_fails_closed(serve, key_file, monkeypatch):
    api, mounted = serve(api_keys_file=str(key_file)), threading.Event()
    stamp = keys.Keyring._file_stamp
    monkeypatch.setattr(keys.Keyring, "_file_stamp", lambda self: mounted.wait(60) and stamp(self))
    monkeypatch.setattr(keys, "PATIENCE_S", 0.01)
    assert [ask(api, "sk-ann").status_code for _ in range(2)] == [200, 200]
    assert api.http.get("/health").status_code == 200
    monkeypatch.setattr(keys, "STALLED_S", 0)
    assert "key file" in error_of(ask(api, "sk-ann"), 401)["message"]
    mounted.set()
    soon(lambda: ask(api, "sk-ann").status_code == 200)


def test_an_open_host_needs_a_key_or_a_decision(monkeypatch):
    def build(host, **settings):
        return create_app(IngressConfig.parse(settings), FakeBackend(), host=host)

    monkeypatch.delenv("DROVER_API_KEYS", raising=False)
    for host in ("127.0.0.1", "127.8.8.8", "::1", "localhost"):
        build(host)
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "localhost.example"):
        with pytest.raises(ConfigError, match="allow_unauthenticated"):
            build(host)
        build(host, allow_unauthenticated=True)
    with pytest.raises(ConfigError, match="cannot read"):
        build("127.0.0.1", api_keys_file="no-such-file.yaml", allow_unauthenticated=True)
    for empty in ("", " , "):
        monkeypatch.setenv("DROVER_API_KEYS", empty)
        with pytest.raises(ConfigError, match="holds no key"):
            build("127.0.0.1", allow_unauthenticated=True)
    monkeypatch.setenv("DROVER_API_KEYS", "one")
    build("0.0.0.0")


def test_cors_is_off_unless_origins_are_listed(serve):
    def allowed(api, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        replies = api.http.options(CHAT, headers=headers), api.post(CHAT, {"origin": origin})
        return [reply.headers.get("access-control-allow-origin") for reply in replies]

    assert allowed(serve(), "https://ui.example") == [None, None]
    api = serve(cors_origins=["https://ui.example/"])
    assert allowed(api, "https://ui.example") == ["https://ui.example"] * 2
    assert allowed(api, "https://other.example") == [None, None]


def test_no_other_engine_route_is_reachable(api):
    for path in (
        "/slots",
        "/slots/0?action=save",
        "/metrics",
        "/lora-adapters",
        "/tools",
    ):
        assert error_of(api.http.get(path), 404)
        assert CHAT in error_of(api.post(path), 404)["message"]
    assert error_of(api.post("/apply-template"), 404)
    assert error_of(api.http.get(CHAT), 405)["code"] == "method_not_allowed"
    assert not api.backend.calls


@pytest.mark.parametrize("state", ["ready", "asleep", "idle", "starting", "waiting", "failed"])
def test_listing_and_probes_wake_nothing(serve, state):
    sleeping = replace(model(aliases=["org/x"], context=99), state=state, facts=None)
    api = serve(sleeping, model("broken", state="failed"))
    assert api.http.get("/health").status_code == 200
    assert api.http.get("/ready").status_code == (
        200 if state in ("ready", "asleep", "idle") else 503
    )
    listed = api.http.get("/v1/models")
    assert [each["id"] for each in listed.json()["data"]] == ["broken", "m"]
    assert "secret" not in listed.text
    found = api.openai.models.retrieve("org/x")
    assert (found.id, found.state, found.context_length) == ("org/x", state, 99)
    assert error_of(api.post(CHAT, messages="go"), 400)
    assert not api.backend.woken
    assert not api.backend.calls
