"""Damaged inputs, outputs and replies of a batch give a result or a clear error, and quickly."""

import io
import json
from contextlib import closing
from pathlib import Path

import pytest

from serve_app.batch.entries import InputEntry, InputFile
from serve_app.batch.index import BatchIndex
from serve_app.batch.items import parse_item
from serve_app.batch.journal import Journal
from serve_app.batch.requests import BatchReply, Outcome, by_name, read_reply
from serve_app.batch.results import read_result, result_line
from serve_app.errors import BadRequest, ConfigError
from tests.support.fuzzing import DEEP, fuzz, json_text, mutate_bytes, mutate_text

MESSAGES = [{"role": "user", "content": 'Say "hi" [\\], {é}'}]
REQUESTS = [
    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"model": "m"}},
    {"id": 7, "messages": MESSAGES, "stream": True},
    {"prompt": MESSAGES, "model": "m"},
    {"input": {"openai_route": "/v1/completions", "openai_input": {"prompt": "Hi"}}},
    {"custom_id": "b", "body": {"input": ["Hi"]}},
]
FIELDS = ["custom_id", "id", "method", "url", "body", "input", "openai_route", "model", "error"]
LINES = "".join(json.dumps(request) + "\n" for request in REQUESTS)
ITEM = parse_item(InputEntry(1, json.dumps(REQUESTS[0])), 1, None)


def test_entries():
    def parse(text):
        item = parse_item(InputEntry(1, text), 1, "m")
        if isinstance(item.request, BadRequest):
            assert len(item.request.message) < 1000
            reply = BatchReply(Outcome.INVALID, message=item.request.message)
            assert read_result(result_line(item, reply)).key == item.key
            raise item.request
        assert isinstance(json.loads(item.request.body), dict)

    def make(rng):
        return json_text(rng, rng.choice(REQUESTS), FIELDS)

    assert all(fuzz(parse, make, clear=BadRequest, cases=1500))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"url": DEEP, "body": {}}', "'url' is not a string"),
        ('{"url": "/v1/completions", "method": DEEP, "body": {}}', "'method' must be POST"),
        ('{"prompt": DEEP}', "cannot be sent"),
    ],
)
def test_a_deeply_nested_field_spoils_only_its_line(text, cause):
    assert cause in parse_item(InputEntry(1, text.replace("DEEP", DEEP)), 1, None).request.message


def indexed(data):
    index = BatchIndex(InputFile(Path("in.jsonl"), io.BytesIO(data)), "m")
    list(index.build())
    return closing(index)


def test_input_files():
    forms = [LINES, json.dumps(REQUESTS), json.dumps(REQUESTS, indent=1), f"# Note\n{LINES}"]

    def parse(data):
        with indexed(data) as index:
            items = list(index.pending())
            assert len({item.key for item in items}) == index.total
            assert [item.line for item in items] == sorted(item.line for item in items)

    def make(rng):
        encoding = rng.choice(["utf-8"] * 6 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
        if rng.random() < 0.5:
            return mutate_bytes(rng, rng.choice(forms).encode(encoding), [b"\xff\xfe", b"\0"])
        return mutate_text(rng, rng.choice(forms)).encode(encoding, "surrogatepass")

    assert all(fuzz(parse, make, clear=ConfigError))


def resume(path, data, retry_failed):
    path.write_bytes(data)
    with indexed(LINES.encode()) as index, closing(Journal(path)) as journal:
        try:
            index.resume(journal, retry_failed=retry_failed)
        except ConfigError:
            assert path.read_bytes() == data
            raise
        assert len(list(journal.read())) == index.succeeded + index.failed


def test_output_files(tmp_path):
    replies = [BatchReply(Outcome.DONE, 200), BatchReply(Outcome.INVALID, 400)] * 2
    with indexed(LINES.encode()) as index:
        results = list(map(result_line, index.pending(), replies))

    def make(rng):
        lines, at = results[:], rng.randrange(len(results))
        if rng.random() < 0.5:
            lines[at] = mutate_bytes(rng, lines[at], [b"\r", b"\n", b"\0"])
        else:
            text = json_text(rng, json.loads(lines[at]), FIELDS)
            lines[at] = text.encode(errors="surrogatepass") + b"\n"
        return b"".join(lines), rng.random() < 0.5

    assert all(fuzz(lambda case: resume(tmp_path / "out", *case), make, clear=ConfigError))


@pytest.mark.parametrize(
    "line",
    [f'{{"id": {DEEP}}}', '{"id": "batch_req_drover1_", "custom_id": 5, "error": {}}'],
    ids=["id", "custom_id"],
)
def test_an_output_line_with_a_field_of_another_type_is_not_ours(tmp_path, line):
    with pytest.raises(ConfigError, match="did not write it"):
        resume(tmp_path / "out", line.encode() + b"\n", retry_failed=True)


def test_replies():
    bodies = [
        {"choices": [{"text": "Hi"}], "usage": {"prompt_tokens": 1, "completion_tokens": 1}},
        {"error": {"message": "No.", "code": "no", "type": "no", "param": "model"}},
        {"data": [{"id": "m", "aliases": ["n"]}]},
    ]

    def parse(case):
        reply = read_reply(case[0], {"retry-after": case[1], "x-request-id": case[1]}, case[2])
        by_name(reply.body)
        assert len(reply.tokens) == 2 and 0 < reply.retry_after_s <= 600
        assert read_result(result_line(ITEM, reply)).failed == (reply.outcome is not Outcome.DONE)

    def make(rng):
        body = json_text(rng, rng.choice(bodies), FIELDS).encode(errors="surrogatepass")
        return rng.choice([200, 200, 400, 429, 503]), mutate_text(rng, "1.5"), body

    assert fuzz(parse, make, cases=1000).accepted


def test_a_reply_that_is_too_deep_to_store_is_a_failure():
    reply = read_reply(200, {}, b'{"choices": %b}' % DEEP.encode())
    assert reply.outcome is Outcome.BROKEN and read_result(result_line(ITEM, reply)).failed
