import json

import pytest

from serve_app.batch.entries import InputEntry
from serve_app.batch.items import parse_item
from serve_app.compat.runpod.job_input import CHAT, COMPLETIONS, parse_job
from serve_app.errors import BadRequest

HI = [{"role": "user", "content": "hi"}]


def item(fields, model="m"):
    text = fields if isinstance(fields, str) else json.dumps(fields)
    return parse_item(InputEntry(9, text), 4, model)


@pytest.mark.parametrize(
    ("fields", "route", "body"),
    [
        (
            {"method": "POST", "url": CHAT, "body": {"model": "x", "messages": HI}},
            CHAT,
            {"model": "x", "messages": HI},
        ),
        (
            {"url": "chat/completions/", "body": {"messages": HI, "model": None}},
            CHAT,
            {"messages": HI},
        ),
        ({"body": {"prompt": "a"}}, COMPLETIONS, {"prompt": "a"}),
        (
            {"prompt": "a", "max_tokens": 3, "messages": None},
            COMPLETIONS,
            {"prompt": "a", "max_tokens": 3},
        ),
        ({"messages": HI, "stream": True, "stream_options": {}}, CHAT, {"messages": HI}),
        ({"input": "a"}, "/v1/embeddings", {"input": "a"}),
        ({"input": {"prompt": "a", "stream": True}}, COMPLETIONS, {"prompt": "a"}),
        (
            {"input": {"openai_route": CHAT, "openai_input": {"messages": HI}}},
            CHAT,
            {"messages": HI},
        ),
        (
            {"openai_route": COMPLETIONS, "openai_input": {"prompt": "a"}},
            COMPLETIONS,
            {"prompt": "a"},
        ),
    ],
)
def test_each_form_of_line_becomes_its_request(fields, route, body):
    request = item(fields | {"custom_id": "x"}).request
    assert (request.method, request.route) == ("POST", route)
    assert json.loads(request.body) == {"model": "m"} | body


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"custom_id": "a", "id": "b"}, "a"),
        ({"id": 0}, "0"),
        ({"custom_id": ""}, "item-4"),
        ({}, "item-4"),
    ],
)
def test_ids(fields, expected):
    parsed = item(fields | {"prompt": "p"}, model=None)
    assert (parsed.custom_id, parsed.request.body) == (expected, b'{"prompt":"p"}')


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ('{"prompt": oops}', "not valid JSON"),
        ("[1]", "Expected a JSON object"),
        ({"text": "a"}, "found 'text'"),
        ({"prompt": "a", "custom_id": [1]}, "'custom_id' must be a string"),
        ({"prompt": "a", "model": 3}, "'model' must be a string"),
        ({"url": "/v1/../admin", "body": {}}, "'url' is '/v1/../admin'"),
        ({"url": "http://elsewhere.invalid/v1/completions", "body": {}}, "must be one of"),
        ({"url": CHAT, "body": "text"}, "'body' must be a JSON object"),
        ({"url": CHAT, "method": "DELETE", "body": {}}, "'method' must be POST"),
        ({"input": {"openai_route": CHAT}}, "'openai_input' must be"),
        ('{"prompt":' + "[" * 300 + "]" * 300 + "}", "cannot be sent"),
    ],
)
def test_a_bad_line_says_what_is_wrong(fields, message):
    assert message in item(fields).request.message


def test_the_digest_ignores_key_order_but_the_body_keeps_it():
    one, other = (
        item({"prompt": "a", "s": {"z": 1, "a": 2}}),
        item({"s": {"a": 2, "z": 1}, "prompt": "a"}),
    )
    assert one.key == other.key
    assert b'{"z":1,"a":2}' in one.request.body


def test_the_digest_is_that_of_format_version_1():
    # Outputs written by earlier releases must still resume.
    assert item({"custom_id": "a", "prompt": "p"}).key.hex() == "885f4072e0bc0d631e391d7dfdb2eac6"
    assert item("{bad").key.hex() == "d1dd073a1cd710a2bb9a8c80b78e0b3c"


def test_runpod_jobs():
    assert parse_job({"openai_route": "/v1/models"}) == ("GET", "/v1/models", {})
    assert parse_job({"prompt": HI, "stream": True}) == (
        "POST",
        CHAT,
        {"messages": HI, "stream": True},
    )
    assert parse_job({"prompt": ["a", "b"]}).route == COMPLETIONS
    for runner in (
        None,
        "text",
        {},
        {"openai_route": 3},
        {"openai_route": "/slots", "openai_input": {}},
    ):
        with pytest.raises(BadRequest):
            parse_job(runner)
