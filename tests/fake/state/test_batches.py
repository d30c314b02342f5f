"""Files and batches, through the openai SDK."""

import json
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from openai.types import FileObject

from serve_app.batch import stored as stored_batches
from serve_app.database.rows import Usage
from tests.support.api_clients import CHAT, Clients, error_of, user
from tests.support.batches import outcome, submit
from tests.support.cluster import ROOT
from tests.support.local_api import SCRIPT
from tests.support.waiting import soon, until


def bodies(count):
    return [{"model": "m", "prompt": f"p{n}"} for n in range(count)]


def ids(lines):
    return [line["custom_id"] for line in lines]


def numbered(count):
    return [f"c{n}" for n in range(count)]


def test_files_come_back_as_they_went_and_only_to_their_key(api, stored):
    sdk, data = api.openai, bytes(range(256)) * 10_000
    made = [sdk.files.create(file=(f"../{n} é.bin", data), purpose="user_data") for n in range(3)]
    FileObject.model_validate(made[0].to_dict(), strict=True)
    assert (made[0].filename, made[0].bytes) == ("../0 é.bin", len(data))
    assert sdk.files.content(made[0].id).content == data
    assert list(sdk.files.list(limit=2, order="asc")) == made
    assert list(sdk.files.list(purpose="batch")) == []

    other, path = api.as_key("boss"), f"/v1/files/{made[0].id}"
    assert list(other.openai.files.list()) == []
    for method, tail in (("GET", ""), ("GET", "/content"), ("DELETE", "")):
        assert error_of(other.http.request(method, path + tail), 404)
    ask = {"input_file_id": made[0].id, "endpoint": CHAT, "completion_window": "24h"}
    assert error_of(other.http.post("/v1/batches", json=ask), 404)

    assert sdk.files.delete(made[0].id).deleted
    assert error_of(api.http.get(path), 404)
    kept = {file.name for file in Path(stored["state_dir"], "files").iterdir()}
    assert kept == {file.id for file in made[1:]}


def test_a_wrong_upload_is_refused_and_leaves_nothing(start, tmp_path):
    api = start(state_dir=str(tmp_path / "state"), limits={"max_file": 100_000})
    for size, purpose, status in ((100_001, "batch", 413), (10**6, "batch", 413), (1, "x", 400)):
        sent = {"files": {"file": b"x" * size}, "data": {"purpose": purpose}}
        assert error_of(api.http.post("/v1/files", **sent), status)
    assert error_of(api.http.post("/v1/files", json={}), 400)["param"] == "file"
    part = b'--b\r\ncontent-disposition: form-data; name="file"; filename="f"\r\n\r\nx\r\n'
    for body in (part, part * 2 + b"--b--", b"junk"):
        kind = {"content-type": "multipart/form-data; boundary=b"}
        assert error_of(api.http.post("/v1/files", content=body, headers=kind), 400)
    assert not list(tmp_path.glob("state/files/*"))
    soon_gone = {"expires_after": {"anchor": "created_at", "seconds": 3600}}
    made = api.openai.files.create(file=b"x" * 100_000, purpose="batch", **soon_gone)
    assert (made.bytes, made.expires_at - made.created_at) == (100_000, 3600)


def test_a_batch_answers_each_line_at_batch_priority_and_counts_as_usage(api):
    lines = [{"model": "m", "messages": user(f"p{n}")} for n in range(20)]
    wrong_route = json.dumps({"custom_id": "url", "url": "/v1/embeddings", "body": {"input": "a"}})
    lines += [{"model": "m", "messages": 7}, "{not json", wrong_route]
    batch = submit(api.openai, lines, CHAT, metadata={"a": "b"})
    done, output, errors = outcome(api.openai, batch)
    assert (done.status, done.metadata) == ("completed", {"a": "b"})
    assert done.request_counts.to_dict() == {"total": 23, "completed": 20, "failed": 3}
    assert ids(output) == numbered(20)
    replies = [line["response"]["body"]["choices"][0]["message"] for line in output]
    assert {reply["content"] for reply in replies} == {SCRIPT}
    assert ids(errors) == ["c20", None, "url"]
    assert errors[0]["response"]["status_code"] == 400
    assert [call.background for call in api.backend.calls] == [True] * 20
    assert api.http.get("/usage").json()["usage"][0]["requests"] == 20
    assert [each.id for each in api.openai.batches.list()] == [batch.id]
    assert error_of(api.as_key("boss").http.get(f"/v1/batches/{batch.id}"), 404)
    with pytest.raises(openai.BadRequestError, match="already ended"):
        api.openai.batches.cancel(batch.id)


def test_it_shows_progress_and_a_cancel_keeps_what_was_answered(api):
    script, sdk = api.backend.script, api.openai
    script.hold, script.released = True, list(range(5))
    batch = submit(sdk, bodies(40))
    soon(lambda: sdk.batches.retrieve(batch.id).request_counts.completed == 5)
    assert sdk.batches.retrieve(batch.id).status == "in_progress"
    sdk.files.delete(batch.input_file_id)
    assert error_of(api.as_key("boss").http.post(f"/v1/batches/{batch.id}/cancel"), 404)
    assert sdk.batches.cancel(batch.id).status == "cancelling"
    done, output, errors = outcome(sdk, batch)
    assert (done.status, len(output), api.backend.running) == ("cancelled", 5, 0)
    assert {line["error"]["code"] for line in errors} == {"batch_cancelled"}
    assert sorted(ids(output + errors)) == sorted(numbered(40))


@pytest.mark.parametrize(("lines", "cause"), [(bodies(4), "over 3 requests"), ([""], "file-")])
def test_a_file_that_is_no_batch_fails_with_its_cause(start, tmp_path, monkeypatch, lines, cause):
    monkeypatch.setattr(stored_batches, "MAX_REQUESTS", 3)
    api = start(state_dir=str(tmp_path))
    done, output, _ = outcome(api.openai, submit(api.openai, lines))
    assert (done.status, output, api.backend.calls) == ("failed", [], [])
    assert cause in done.errors.data[0].message


def test_revoking_its_key_stops_a_batch(start, tmp_path, key_file, caplog):
    caplog.set_level("INFO")
    api, keys = start(state_dir=str(tmp_path)), key_file.read_text()
    api.backend.script.hold = True
    batch = submit(api.openai, bodies(500))
    soon(lambda: api.backend.running)
    key_file.write_text(keys.replace("key: ann", "key: new") + "  - {name: wrong}\n")
    api.backend.script.hold = False
    soon(lambda: "has ended" in caplog.text)
    key_file.write_text(keys)
    done, output, errors = outcome(api.openai, batch)
    assert sorted(ids(output + errors)) == sorted(numbered(500))
    assert (done.status, done.errors.data[0].code) == ("failed", "invalid_api_key")
    assert len(output) <= len(api.backend.calls) < 500


def test_lines_for_an_unknown_model_fail_alone_however_many(start, tmp_path, monkeypatch):
    monkeypatch.setattr("serve_app.batch.retries._FIRST_CONTACT_S", 0)
    monkeypatch.setattr("serve_app.batch.index.MANY", 3)
    api = start(state_dir=str(tmp_path))
    batch = submit(api.openai, [{"model": "typo", "prompt": "a"}] * 5 + bodies(5))
    done, output, errors = outcome(api.openai, batch)
    assert (done.status, ids(errors + output), len(output)) == ("completed", numbered(10), 5)


def test_a_key_with_no_tokens_left_holds_up_no_other(start, tmp_path, key_file, monkeypatch):
    monkeypatch.setattr("serve_app.api.request.leased.LONGEST_PAUSE_S", 0.5)
    api = start(state_dir=str(tmp_path))
    api.service.usage.add("bob", "m", Usage(1, 50))
    bob = api.as_key("bob").openai
    waiting = [submit(bob, bodies(1)) for _ in range(5)]
    assert outcome(api.openai, submit(api.openai, bodies(1)))[0].status == "completed"
    assert len(api.backend.calls) == 1
    key_file.write_text(key_file.read_text().replace("tokens_per_day: 50", "tokens_per_day: 999"))
    assert {outcome(bob, batch)[0].status for batch in waiting} == {"completed"}


def test_one_keys_long_batches_leave_room_for_anothers(start, tmp_path):
    api = start(state_dir=str(tmp_path))
    api.backend.script.hold, api.backend.script.released = True, [3]
    boss = api.as_key("boss").openai
    *_, last = [submit(boss, bodies(1)) for _ in range(5)]
    soon(lambda: api.backend.running == 3)
    assert outcome(boss, boss.batches.cancel(last.id))[0].status == "cancelled"
    assert outcome(api.openai, submit(api.openai, bodies(1)))[0].status == "completed"


def test_each_line_is_answered_once_however_often_the_server_is_killed(stored, start, key_file):
    settings = json.dumps(stored | {"api_keys_file": str(key_file)})
    command, batch, seen = (
        [sys.executable, "-m", "tests.support.api_process", settings, "60"],
        None,
        0,
    )
    for _ in range(2):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=ROOT, **pipes) as server:
            try:
                sdk = Clients(server.stdout.readline().strip(), "ann").openai
                batch = batch or submit(sdk, bodies(200))

                def more(sdk=sdk, batch=batch, seen=seen):
                    count = sdk.batches.retrieve(batch.id).request_counts.completed
                    return count > seen and count

                seen = until(more)
            finally:
                server.kill()
    both = start(**stored), start(**stored)
    done, output, errors = outcome(both[0].openai, batch)
    assert (done.status, ids(output), errors) == ("completed", numbered(200), [])
    assert 0 < sum(len(api.backend.calls) for api in both) <= 200 - seen


def test_files_can_be_on_an_object_store(start, postgres, s3, monkeypatch):
    s3.create_bucket(Bucket="team")
    monkeypatch.setenv("DROVER_DATABASE_URL", postgres.new_database())
    first, second = (start(state_dir="s3://team/state") for _ in range(2))
    _, output, _ = outcome(second.openai, submit(first.openai, bodies(3)))
    assert ids(output) == numbered(3)
    assert s3.list_objects_v2(Bucket="team", Prefix="state/files/")["KeyCount"] == 2
