import pytest

from serve_app.batch.requests import Outcome, read_reply


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        (200, b"{}", Outcome.DONE),
        (200, b"<html>", Outcome.BROKEN),
        (200, b'{"error": "late"}', Outcome.BROKEN),
        (302, b"", Outcome.REFUSED),
        (400, b'{"error": {"param": "messages"}}', Outcome.INVALID),
        (400, b'{"error": {"param": "model"}}', Outcome.REFUSED),
        (404, b"Path not found", Outcome.REFUSED),
        (408, b"", Outcome.BROKEN),
        (413, b"[]", Outcome.INVALID),
        (502, b"\xff", Outcome.BROKEN),
    ],
)
def test_whose_fault_a_reply_is(status, body, outcome):
    assert read_reply(status, {}, body).outcome is outcome


@pytest.mark.parametrize(("text", "seconds"), [("7", 7), ("nan", 1), ("soon", 1), ("inf", 600)])
def test_retry_after(text, seconds):
    assert read_reply(429, {"retry-after": text}, b"").retry_after_s == seconds
