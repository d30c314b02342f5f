"""Stored responses, through the openai SDK."""

import openai
import pytest
import sqlalchemy as sa
from openai.types.responses import CompactedResponse, Response, ResponseItemList

from serve_app.database import tables
from serve_app.errors import Unavailable
from tests.support.api_clients import CHAT, RESPONSE_EVENT, RESPONSES, error_of, turn
from tests.support.fake_script import Raw
from tests.support.local_api import SCRIPT, run
from tests.support.waiting import soon

ODD = "a NUL \0, a quote ' and 😀"


def create(api, text="go", **more):
    return api.openai.responses.create(model="m", input=text, **more)


def last_prompt(api):
    return [(m["role"], m["content"]) for m in api.backend.bodies()[-1]["messages"]]


def ended(api, response):
    def look():
        found = api.openai.responses.retrieve(response.id)
        return found.status not in ("queued", "in_progress") and found

    return soon(look)


def rows(api):
    count = sa.select(sa.func.count()).select_from(tables.responses)
    return run(api.service.storage.database.run(lambda db: db.scalar(count), writes=False))


def test_a_conversation_goes_on_from_any_replica_and_after_a_restart(api, start, stored):
    first = create(api, ODD, store=True, instructions="Only for this turn.")
    api.stop()
    api = start(**stored)
    assert api.openai.responses.retrieve(first.id) == first
    *_, done = create(api, "two", store=True, previous_response_id=first.id, stream=True)
    third = create(api, "three", store=True, previous_response_id=done.response.id)
    said = ("assistant", SCRIPT)
    assert last_prompt(api) == [("user", ODD), said, ("user", "two"), said, ("user", "three")]
    assert third.previous_response_id == done.response.id
    Response.model_validate(api.http.get(f"{RESPONSES}/{third.id}").json(), strict=True)

    listed = api.http.get(f"{RESPONSES}/{third.id}/input_items").json()
    ResponseItemList.model_validate(listed, strict=True)
    items = api.openai.responses.input_items.list(third.id, order="asc", limit=2)
    assert [item.content[0].text for item in items] == [ODD, SCRIPT, "two", SCRIPT, "three"]

    create(
        api,
        [{"type": "item_reference", "id": first.output[0].id}, {"role": "user", "content": "x"}],
    )
    assert last_prompt(api) == [said, ("user", "x")]
    with api.socket() as socket:
        turn(socket, model="m", input="again", previous_response_id=first.id)
    assert last_prompt(api) == [("user", ODD), said, ("user", "again")]


@pytest.mark.parametrize(
    ("setting", "asked", "kept"),
    [(False, None, False), (False, True, True), (True, None, True), (True, False, False)],
)
def test_it_stores_only_when_told_to(start, tmp_path, setting, asked, kept):
    api = start(state_dir=str(tmp_path), store_responses=setting)
    made = api.post(RESPONSES, input="go", store=asked).json()
    assert (made["store"], rows(api)) == (kept, kept)
    if not kept:
        refused = api.post(RESPONSES, input="go", previous_response_id=made["id"])
        assert error_of(refused, 400)["code"] == "previous_response_not_found"


def test_no_other_key_can_reach_it(api):
    made, other = create(api, store=True), api.as_key("boss")
    path = f"{RESPONSES}/{made.id}"
    for method, tail in (("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")):
        assert error_of(other.http.request(method, path + tail), 404)
    assert error_of(other.post(RESPONSES, input="go", previous_response_id=made.id), 400)
    reference = {"type": "item_reference", "id": made.output[0].id}
    assert error_of(other.post(RESPONSES, input=[reference]), 400)
    assert error_of(api.http.get(f"{RESPONSES}/%00'"), 404)
    assert api.openai.responses.retrieve(made.id) == made


def test_a_deleted_turn_stays_only_while_a_later_one_needs_it(api):
    first = create(api, "one", store=True)
    second = create(api, "two", store=True, previous_response_id=first.id)
    api.openai.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        api.openai.responses.retrieve(first.id)
    create(api, "three", previous_response_id=second.id)
    assert last_prompt(api)[0] == ("user", "one")
    api.openai.responses.delete(second.id)
    assert rows(api) == 0


def test_it_expires_and_is_then_removed(start, stored):
    api = start(**stored, responses_max_age_s=0.2)
    made = create(api, store=True)
    soon(lambda: api.http.get(f"{RESPONSES}/{made.id}").status_code == 404)
    api.stop()
    api = start(**stored)
    soon(lambda: rows(api) == 0)


def test_background_work_outlives_its_ingress_replica(api, start, stored):
    api.backend.script.hold = True
    queued = create(api, background=True)
    assert (queued.status, queued.output, queued.background) == ("queued", [], True)
    soon(lambda: api.backend.running)
    assert api.openai.responses.retrieve(queued.id).status == "in_progress"
    assert "still being" in api.post(RESPONSES, input="x", previous_response_id=queued.id).text
    api.stop()
    done = ended(api := start(**stored), queued)
    assert (done.status, done.output_text, done.usage.total_tokens) == ("completed", SCRIPT, 23)
    assert api.openai.responses.cancel(queued.id) == done


def test_cancelling_from_another_replica_ends_the_generation(api, start, stored):
    api.backend.script.hold = True
    queued = create(api, background=True)
    soon(lambda: api.backend.running)
    assert start(**stored).openai.responses.cancel(queued.id).status == "cancelled"
    soon(lambda: not api.backend.running)
    assert ended(api, queued).status == "cancelled"
    api.backend.script.hold = False
    assert error_of(api.http.post(f"{RESPONSES}/{create(api, store=True).id}/cancel"), 400)


def test_a_background_stream_is_picked_up_where_it_was_left(api):
    pieces = api.backend.script.recite(CHAT)
    api.backend.script.plan = [Raw(200, [*pieces[:5], None, *pieces[5:]])]
    with create(api, background=True, stream=True) as stream:
        begun = [next(stream) for _ in range(3)]
    api.backend.script.released.append(0)
    rest = api.openai.responses.retrieve(begun[0].response.id, stream=True, starting_after=2)
    events = [*begun, *rest]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for event in events:
        RESPONSE_EVENT.validate_python(event.to_dict(), strict=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == SCRIPT
    assert events[-1].response == api.openai.responses.retrieve(begun[0].response.id)


def test_a_background_request_that_is_wrong_fails_at_once_or_says_why(api):
    assert error_of(api.post(RESPONSES, input=7, background=True), 400)
    assert error_of(api.post(RESPONSES, input="go", background=True, store=False), 400)
    api.backend.script.plan = [Raw(400, ['{"error": {"code": 400, "message": "no such token"}}'])]
    failed = ended(api, create(api, background=True))
    assert (failed.status, "no such token" in failed.error.message) == ("failed", True)


def test_a_background_stream_that_is_lost_fails_and_is_not_begun_again(api):
    api.backend.script.plan = [Raw(200, [*api.backend.script.recite(CHAT)[:5], None])]
    api.backend.errors = [None, Unavailable("no slot", code="queue_timeout", retry_after_s=0.01)]
    with create(api, background=True, stream=True) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
        api.backend.script.released.append(0)
        *_, last = stream
    assert (last.type, len(api.backend.calls)) == ("response.failed", 2)


def test_a_background_response_counts_once_against_the_rate(start, tmp_path, key_file):
    key_file.write_text("keys: [{name: ann, key: ann, requests_per_minute: 1}]")
    api = start(state_dir=str(tmp_path))
    assert ended(api, create(api, background=True)).status == "completed"


def test_a_turn_outlives_the_deletion_of_the_one_before_while_it_runs(api):
    first = create(api, "one", store=True)
    pieces = api.backend.script.recite(CHAT)
    api.backend.script.plan = [Raw(200, [*pieces[:5], None, *pieces[5:]])]
    with create(api, "two", store=True, previous_response_id=first.id, stream=True) as stream:
        api.openai.responses.delete(first.id)
        api.backend.script.released.append(1)
        *_, last = stream
    create(api, "three", previous_response_id=last.response.id)
    assert [text for role, text in last_prompt(api) if role == "user"] == ["one", "two", "three"]


def test_a_compacted_conversation_stands_for_the_whole(api):
    first = create(api, "My name is Ada.", store=True)
    raw = api.post(f"{RESPONSES}/compact", previous_response_id=first.id).json()
    compacted = CompactedResponse.model_validate(raw, strict=True)
    assert last_prompt(api)[:2] == [("user", "My name is Ada."), ("assistant", SCRIPT)]
    assert [item.type for item in compacted.output] == ["compaction"]
    create(api, [*raw["output"], {"role": "user", "content": "Who am I?"}])
    prompt = str(last_prompt(api))
    assert all(text in prompt for text in ("My name is Ada.", "the end", "Who am I?"))
    damaged = raw["output"][0] | {"encrypted_content": "drover1:?"}
    assert "damaged" in error_of(api.post(RESPONSES, input=[damaged]), 400)["message"]
