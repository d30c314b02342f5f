"""Each id is in the output exactly once, whatever happens to the run or the files."""

import json
import resource
import signal

import pytest

from tests.support.batch_endpoint import failure
from tests.support.batches import prompts
from tests.support.waiting import soon


def test_results_are_in_openais_format(batch, endpoint):
    batch.write({"custom_id": "a", "prompt": "x\u2028y"})
    printed = batch.run()
    (result,) = batch.results()
    assert result.pop("id").startswith("batch_req_")
    body = {
        "choices": [{"text": "x\u2028y"}],
        "usage": {"prompt_tokens": 3, "completion_tokens": 5},
    }
    response = {"status_code": 200, "request_id": "req-1", "body": body}
    assert result == {"custom_id": "a", "response": response, "error": None}
    assert "1 succeeded, 0 failed\n3 tokens read and 5 generated" in printed.out
    assert "tokens/s" in printed.out
    assert sorted(path.name for path in batch.out.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_killed_runs_lose_nothing_and_repeat_nothing(batch, endpoint):
    batch.write(*prompts(3000))
    finished = set()
    for reached in (1, 1200):
        endpoint.allowance = reached + 900
        endpoint.seen.clear()
        with batch.spawn() as process:
            try:
                soon(lambda n=reached: batch.written() >= n)
            finally:
                process.kill()
        assert not finished & set(endpoint.prompts())
        whole_lines = batch.out.read_text().split("\n")[:-1]
        finished = {json.loads(line)["custom_id"].replace("c", "p") for line in whole_lines}
    endpoint.allowance = float("inf")
    endpoint.seen.clear()
    batch.run()
    assert not finished & set(endpoint.prompts())
    batch.assert_complete(3000)


def test_a_second_run_is_refused_and_a_signal_stops_the_first_cleanly(batch, endpoint):
    batch.write(*prompts(20))
    endpoint.allowance = 5
    with batch.spawn() as process:
        try:
            soon(lambda: batch.written() == 5)
            assert "another `drover batch` is writing" in batch.run(status=1).err
        finally:
            process.send_signal(signal.SIGTERM)
        printed = process.communicate(timeout=20)[0]
    assert process.returncode == 1
    assert "5 succeeded, 0 failed, 15 still to do" in printed
    assert "resume" in printed and "Traceback" not in printed


def test_an_output_cut_anywhere_resumes(batch, endpoint):
    batch.write(*prompts(3))
    batch.run()
    whole = batch.out.read_bytes()
    line = whole.index(b"\n") + 1
    cuts = [whole[:n] for n in (0, 1, 20, 60, line - 2, line - 1, line, line + 1, 2 * line - 1)]
    for cut in [
        *cuts,
        whole[:line] + b"\0" * 99,
        whole[: line + 9] + b"\0" * 99,
        whole[:-1],
        whole,
    ]:
        batch.out.write_bytes(cut)
        endpoint.seen.clear()
        batch.run()
        batch.assert_complete(3)
        assert len(endpoint.seen) == 3 - cut.count(b'"error":null}')


def test_a_full_disk_stops_the_run_with_whole_lines(batch):
    batch.write(*prompts(200))
    with batch.spawn(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))
    ) as process:
        printed = process.communicate(timeout=20)[0]
    assert process.returncode == 1
    assert f"cannot write {batch.out}" in printed and "Traceback" not in printed
    assert 0 < len(batch.results()) < 200
    batch.run()
    batch.assert_complete(200)


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b"notes\n",
        b"\0\0\0",
        b'{"id":"batch_req_1","custom_id":"c0","error":null}\n',
        b'{"id":"b"}',
        '{"notes": 1}'.encode("utf-16-le"),
    ],
)
@pytest.mark.parametrize("options", [(), ("--retry-failed",)])
def test_a_foreign_output_is_left_alone(batch, endpoint, content, options):
    batch.write(*prompts(2))
    batch.out.write_bytes(content)
    assert "did not write it" in batch.run(*options, status=2).err
    assert (batch.out.read_bytes(), endpoint.seen) == (content, [])


@pytest.mark.parametrize(
    ("entries", "model"), [(prompts(2, prompt="other"), "m"), (prompts(1), "m"), (prompts(2), "n")]
)
def test_the_output_of_other_requests_is_left_alone(batch, entries, model):
    batch.write(*prompts(2))
    batch.run()
    batch.out.write_bytes(content := batch.out.read_bytes() + b'{"id":"batch_r')
    batch.write(*entries)
    batch.model = model
    assert "answers no request" in batch.run("--retry-failed", status=2).err
    assert batch.out.read_bytes() == content


@pytest.mark.parametrize("end", [b"\r", b"\r\n"])
def test_an_output_saved_with_other_line_ends_reads_the_same(batch, endpoint, end):
    batch.write(*prompts(2))
    batch.run()
    batch.out.write_bytes(content := batch.out.read_bytes().replace(b"\n", end))
    batch.write(*prompts(2, start=5))
    assert "answers no request" in batch.run(status=2).err
    assert batch.out.read_bytes() == content
    batch.write(*prompts(3))
    batch.run()
    assert (sorted(batch.by_id()), len(endpoint.seen)) == (["c0", "c1", "c2"], 3)


def test_the_errors_of_another_batch_are_left_alone(batch):
    batch.write({"custom_id": "theirs"})
    batch.run(status=1)
    content = batch.out.read_bytes()
    batch.write(*prompts(2))
    assert "holds only errors" in batch.run("--retry-failed", status=2).err
    assert batch.out.read_bytes() == content


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.replace(b"drover1_", b"drover2_"), "a later release"),
        (lambda data: data + b"damage\n" + data, "out.jsonl:2: this line is damaged"),
        (lambda data: data + data, "out.jsonl:2: this is a second result"),
        (lambda data: data + data[:-1] * 2, "out.jsonl:2: this line is damaged"),
        (lambda data: data + data[:40] + data[:-1], "out.jsonl:2: this line is damaged"),
        (lambda data: data[:-1] + data[:9], "did not write it"),
        (lambda data: data[:-1].replace(b"p0", b"\xe9"), "did not write it"),
    ],
)
def test_an_edited_output_is_explained(batch, edit, message):
    batch.write(*prompts(1))
    batch.run()
    batch.out.write_bytes(content := edit(batch.out.read_bytes()))
    assert message in batch.run(status=2).err
    assert batch.out.read_bytes() == content


def test_the_input_is_never_the_output(batch):
    batch.write(*prompts(1))
    batch.out.symlink_to(batch.source)
    assert "is the input" in batch.run(status=2).err


def test_an_input_may_grow_and_be_saved_another_way(batch, endpoint):
    batch.write(*prompts(3))
    batch.run()
    batch.source.write_text(json.dumps(prompts(5)[::-1], indent=2), "utf-16")
    batch.run()
    batch.assert_complete(5)
    assert len(endpoint.seen) == 5


def test_an_input_that_changes_during_the_run_stops_it(batch, endpoint):
    batch.write(*prompts(40, pad="x" * 9000))
    endpoint.fault = lambda body: batch.source.write_text("") or None
    assert "changed during the run" in batch.run(status=1).err
    assert not batch.out.exists() or not batch.errors()


def test_an_output_removed_during_the_run_is_not_a_success(batch, endpoint):
    batch.write(*prompts(2))
    endpoint.fault = lambda body: batch.out.unlink(missing_ok=True)
    assert "was removed" in batch.run(status=1).err


@pytest.mark.parametrize("status", [None, 401])
def test_an_output_replaced_during_the_run_is_noticed_and_left_alone(batch, endpoint, status):
    def save_with_a_backup(body):
        batch.out.rename(batch.out.with_suffix(".bak"))
        batch.out.write_text("notes")
        return failure(status, "no_key") if status else None

    batch.write(*prompts(1))
    endpoint.fault = save_with_a_backup
    assert ("API key" if status else "removed or replaced") in batch.run(status=1).err
    assert batch.out.read_text() == "notes"


def test_an_output_that_cannot_be_looked_at_is_explained(batch):
    batch.write(*prompts(1))
    batch.out = batch.out.with_name("x" * 300)
    assert "cannot write" in batch.run(status=2).err


def test_bad_lines_become_errors_once_and_can_be_repaired(batch, endpoint):
    good, long = prompts(2), {"custom_id": "c3", "prompt": "long"}
    batch.write(good[0], "", "{bad", {"custom_id": "c2"}, good[0], long, good[1])
    endpoint.fault = lambda body: failure(400, "too_long") if body["prompt"] == "long" else None
    for _ in range(2):
        assert "2 succeeded, 4 failed" in batch.run(status=1).out
        assert {n: (r["custom_id"], r["error"]["code"]) for n, r in batch.errors().items()} == {
            3: (None, "invalid_json"),
            4: ("c2", "invalid_request"),
            5: (None, "duplicate_custom_id"),
            6: ("c3", "too_long"),
        }
        assert (batch.written(), len(endpoint.seen)) == (6, 3)
    assert batch.errors()[5]["error"]["message"] == "line 5: The id 'c0' is already used on line 1."
    assert batch.errors()[6]["response"]["status_code"] == 400

    batch.write(*prompts(4))
    assert "add --retry-failed" in batch.run(status=2).err
    batch.out.chmod(0o600)
    batch.run("--retry-failed")
    batch.assert_complete(4)
    assert sorted(endpoint.prompts()[3:]) == ["p2", "p3"]
    assert batch.out.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("lines", "message"),
    [(None, "cannot read"), ([""], "holds no requests"), (["a,b"] * 100, "line 1: This is not")],
)
def test_an_unusable_input_leaves_no_output(batch, lines, message):
    if lines:
        batch.write(*lines)
    assert message in batch.run(status=2).err
    assert not batch.out.exists()
