import json

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.api_clients import turn, user
from tests.support.fake_script import Cut
from tests.support.local_api import SCRIPT
from tests.support.response_sockets import Talk
from tests.support.waiting import soon

NOT_FOUND = "previous_response_not_found"


def test_a_turn_continues_the_last_one_on_its_connection(api):
    api.backend.script.plan = [Cut(4, events=True)]
    with api.socket() as socket, api.socket() as other:
        first = turn(socket, input="one")
        assert first["output"][0]["content"][0]["text"] == SCRIPT
        assert (
            turn(other, input="x", previous_response_id=first["id"])["error"]["code"] == NOT_FOUND
        )
        second = turn(socket, input="two", previous_response_id=first["id"])
        assert second["previous_response_id"] == first["id"]
        assert [m["content"] for m in api.backend.bodies()[-1]["messages"]] == [
            "one",
            SCRIPT,
            "two",
        ]
        assert api.service.buffered > 0
    api.wait_until_idle()
    assert sorted(record.status for record in api.records) == [200, 200, 400]


def test_a_failed_turn_forgets_its_predecessor_and_the_connection_goes_on(api):
    stray = {"type": "function_call_output", "call_id": "nope", "output": "1"}
    with api.socket() as socket:
        after = {"previous_response_id": turn(socket, input="one")["id"]}
        assert turn(socket, input=[stray], **after)["status"] == 400
        assert turn(socket, input="two", **after)["error"]["code"] == NOT_FOUND
        socket.send("{bad")
        assert json.loads(socket.recv(60))["error"]["code"] == "invalid_json"
        assert turn(socket, input="three")["status"] == "completed"


def test_a_client_that_leaves_stops_its_generation(api):
    api.backend.script.hold = True
    with api.socket() as socket:
        socket.send(json.dumps({"type": "response.create", "input": "go"}))
        soon(lambda: api.backend.running == 1)
    api.wait_until_idle()
    assert (api.backend.running, api.records[0].status) == (0, 499)


def test_keys_limits_and_origins_hold(serve, tmp_path):
    (file := tmp_path / "keys.yaml").write_text(
        "keys: [{name: a, key: sk-a, requests_per_minute: 1}]"
    )
    api = serve(api_keys_file=str(file), key="sk-a", cors_origins=["https://ui.example"])
    with api.socket(origin="https://ui.example") as socket:
        assert [turn(socket, input="go")["status"] for _ in range(2)] == ["completed", 429]
    with pytest.raises(InvalidStatus, match="403"):
        api.socket(origin="https://other.example").close()
    api.key = "sk-wrong"
    with pytest.raises(InvalidStatus, match="401"):
        api.socket().close()


def test_requests_that_are_sent_together_are_answered_in_turn(api):
    with api.socket() as socket:
        talk = Talk(socket)
        for text in ("one", "two"):
            talk.create(input=text, store=False)
        assert talk.ended()["id"] != talk.ended()["id"]
    half = len(talk.events) // 2
    assert talk.kinds()[:half] == talk.kinds()[half:]
    assert [body["messages"] for body in api.backend.bodies()] == [user("one"), user("two")]


@pytest.mark.parametrize("stores", [False, True])
def test_what_was_not_stored_ends_with_its_connection_or_a_failure(serve, tmp_path, stores):
    api = serve(**{"state_dir": str(tmp_path)} if stores else {})
    with api.socket() as socket:
        earlier = turn(socket, input="one", store=False)["id"]
    with api.socket() as socket:
        failed = turn(socket, input="one", store=False)["id"]
        assert turn(socket, input=7, previous_response_id=failed)["status"] == 400
        for gone in (earlier, failed, "resp_none"):
            event = turn(socket, input="two", store=False, previous_response_id=gone)
            assert (event["status"], event["error"]["code"]) == (400, NOT_FOUND)
            assert event["error"]["message"] and event["error"]["param"] == "previous_response_id"
        assert turn(socket, input="anew", store=False)["status"] == "completed"
