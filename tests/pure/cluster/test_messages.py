"""What one release sends, another must read."""

import io
import json
import pickle
import pickletools
from dataclasses import replace
from types import SimpleNamespace

import pytest
from ray.serve.config import RequestRouterConfig

from serve_app import app
from serve_app.cluster.replies import plain
from serve_app.cluster.replies.wire import ReturnAddress
from serve_app.cluster.routing import messages
from serve_app.cluster.state import gcs_store, problems, releases
from serve_app.cluster.state.records import ReplicaReport, StoredState, Traffic
from serve_app.engine.calls import Call, Facts
from serve_app.errors import ConfigError, Unavailable

CALL = Call("/v1/completions", b"{}", prefixes=("a", "b"), revision="r", background=True)
ADDRESS = ReturnAddress("10.0.0.1", 1, "secret")
FACTS = Facts("generate", 512, 2, 1000, "b1", template={"bos_token": "<s>"})


class OnlyBuiltins(pickle.Unpickler):
    def find_class(self, module, name):
        assert (module, name) == ("builtins", "dict")
        return dict


def sent(value):
    return OnlyBuiltins(io.BytesIO(pickle.dumps(value))).load()


def request(deadline=0):
    return messages.ReplicaRequest(CALL, deadline, 4, frozenset("x"), False, {}, {}, ADDRESS, 7)


def test_a_request_arrives_with_no_class_and_the_time_that_was_left(monkeypatch):
    monkeypatch.setattr(messages, "time", SimpleNamespace(monotonic=lambda: 104))
    assert messages.read_request(sent(request(110))) == (replace(CALL, timeout_s=6), ADDRESS, 7)


def test_facts_and_errors_arrive_with_no_class():
    assert messages.read_facts(sent(messages.of_facts(FACTS))) == FACTS
    error = messages.read_error(sent(messages.of_error(Unavailable("why", retry_after_s=2))))
    assert (type(error), error.message, error.retry_after_s) == (Unavailable, "why", 2)


def test_the_first_version_is_read_with_its_fewest_fields_and_with_unknown_ones():
    where = {"host": "10.0.0.1", "port": 1, "secret": "secret", "new": 1}
    call = {"path": "/p", "body": b"{}", "new": 1}
    message = {"protocol": 1, "call": call, "reply_to": where, "number": 7, "new": 1}
    assert messages.read_request(message) == (Call("/p", b"{}"), ADDRESS, 7)


def test_an_error_of_a_later_release_keeps_its_status_and_code():
    later = plain.error_to_plain(Unavailable("why", code="new")) | {"kind": "New", "status": 418}
    error = plain.error_from_plain(later)
    assert (error.status, error.code, error.message) == (418, "new", "why")


@pytest.mark.parametrize(("message", "age"), [({"protocol": 2}, "newer"), (FACTS, "older")])
def test_another_version_is_refused_with_what_to_do(message, age):
    for read in (messages.read_request, messages.read_facts):
        with pytest.raises(Unavailable, match=f"{age} release.*restart the cluster"):
            read(message)


def test_the_router_is_sent_by_its_name_alone():
    code = RequestRouterConfig(**app._ROUTER)._serialized_request_router_cls
    texts = [argument for _, argument, _ in pickletools.genops(code) if isinstance(argument, str)]
    assert texts == ["serve_app.cluster.routing.router", "CacheRouter"]


@pytest.mark.parametrize("alive", [True, False])
def test_nothing_starts_beside_a_live_part_of_the_first_release(monkeypatch, alive):
    old = ReplicaReport(digest="d", state="ready", model="m", ready_at=1)
    state = StoredState(reports={"r": old}, traffic={"i": Traffic(models={})})
    monkeypatch.setattr(gcs_store, "read", lambda: state)
    monkeypatch.setattr(releases.gcs, "actor_is_alive", lambda actor: alive)
    checks = {releases.check_ingresses: "an ingress", releases.check_replicas: "the model m"}
    for check, other in checks.items():
        if alive:
            with pytest.raises(ConfigError, match=f"{other} on this cluster runs an older"):
                check()
        else:
            assert check() is None


def test_a_record_that_cannot_be_read_is_shown_and_neither_used_nor_removed(monkeypatch):
    monkeypatch.setattr(problems, "_current", {})
    monkeypatch.setattr(problems, "_LASTING_S", 0)
    known = {"digest": "d", "state": "ready"}
    found = {"first": known, "more": known | {"new": 1}, "later": known | {"version": 2}}
    state = gcs_store.parse({f"card/{k}": json.dumps(v).encode() for k, v in found.items()})
    assert (list(state.reports), state.keys) == (["first", "more"], ("card/first", "card/more"))
    (problem,) = problems.lasting()
    assert problem.endswith("are ignored: card/later")
