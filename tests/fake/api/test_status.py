import json

import pytest

from tests.support.api_clients import error_of
from tests.support.cluster_states import showing, varied
from tests.support.local_api import FakeBackend


@pytest.fixture
def locked(tmp_path):
    keys = [
        {"name": "all", "key": "k1"},
        {"name": "few", "key": "k2", "models": ["gpt", "yielded"]},
    ]
    (tmp_path / "keys.yaml").write_text(json.dumps({"keys": keys}))
    with showing(FakeBackend(), varied(), api_keys_file=str(tmp_path / "keys.yaml")) as api:
        yield api


def test_the_data_needs_a_key_and_wakes_nothing(locked):
    error_of(locked.http.get("/status"), 401)
    error_of(locked.http.get("/status", headers={"x-api-key": "wrong"}), 401)
    reply = locked.http.get("/status", headers={"x-api-key": "k1"})
    assert (len(reply.json()["models"]), len(reply.json()["nodes"])) == (6, 2)
    assert reply.headers["cache-control"] == "no-store"
    assert locked.backend.calls == locked.backend.woken == locked.records == []


def test_a_limited_key_learns_nothing_of_other_models(locked):
    reply = locked.http.get("/status", headers={"x-api-key": "k2"})
    assert [(m["name"], m["reason"]) for m in reply.json()["models"]] == [
        ("chat", ""),
        ("yielded", "it gave its place to another model"),
    ]
    assert "loading" not in reply.text
    assert reply.json()["nodes"] == reply.json()["ingresses"] == []


def test_the_page_needs_no_key_and_allows_only_its_own_files(locked):
    for path, kind in (("/ui", "html"), ("/ui/main.js", "javascript"), ("/ui/style.css", "css")):
        reply = locked.http.get(path)
        assert reply.headers["content-type"] == f"text/{kind}; charset=utf-8"
        policy = reply.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy


@pytest.mark.parametrize("name", ["nothing.js", "index.html", "..%2Fstatus.py", "a/main.js"])
def test_nothing_else_is_served(locked, name):
    error_of(locked.http.get(f"/ui/{name}"), 404)
