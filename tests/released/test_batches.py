"""A run of `drover batch` that the first release began is resumed, and no line is asked twice."""

import json

import pytest

from tests.released.machine import drover
from tests.support.batch_endpoint import BatchEndpoint


@pytest.fixture
def endpoint():
    server = BatchEndpoint()
    yield server
    server.close()


def resume(endpoint, source, out, *options):
    # The input has lines that are no requests, so every run ends in failure.
    drover("batch", source, "--out", out, "--url", endpoint.url, "--model", "m", *options, status=1)


def ids(data):
    return sorted(json.loads(line)["id"] for line in data.splitlines())


@pytest.mark.parametrize("source", ["in.jsonl", "in.json"])
def test_a_finished_run_asks_nothing(v1, endpoint, source):
    out = v1 / f"batch/{source}.out"
    before = out.read_bytes()
    resume(endpoint, f"batch/{source}", out)
    assert endpoint.seen == []
    assert out.read_bytes() == before
    # A run that refused the output would have asked nothing either.
    out.write_bytes(b"".join(line for line in before.splitlines(True) if b'"last"' not in line))
    resume(endpoint, f"batch/{source}", out)
    assert endpoint.prompts() == ["The end"]


def test_a_run_that_was_killed_within_a_line_asks_only_for_that_one(v1, endpoint):
    out = v1 / "batch/in.jsonl.out"
    whole = out.read_bytes()
    *done, last = whole.splitlines(keepends=True)
    out.write_bytes(b"".join(done) + last[: len(last) // 2])
    resume(endpoint, "batch/in.jsonl", out)
    assert endpoint.prompts() == ["The end"]
    assert out.read_bytes().startswith(b"".join(done))
    assert ids(out.read_bytes()) == ids(whole)


def test_retry_failed_asks_only_for_what_failed(v1, endpoint):
    out = v1 / "batch/in.jsonl.out"
    before = out.read_bytes()
    resume(endpoint, "batch/in.jsonl", out, "--retry-failed")
    assert endpoint.prompts() == ["Refused once"]
    succeeded = {line for line in before.splitlines() if not json.loads(line)["error"]}
    assert succeeded < set(out.read_bytes().splitlines())
    assert ids(out.read_bytes()) == ids(before)
