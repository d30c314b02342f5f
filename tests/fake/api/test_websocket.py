import json

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.api_clients import turn
from tests.support.fake_script import Cut
from tests.support.local_api import SCRIPT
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
