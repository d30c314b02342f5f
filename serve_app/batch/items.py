"""Parses an entry of the input into a request, or into the error that it will be reported as."""

import hashlib
from dataclasses import dataclass
from typing import Any

import orjson

from serve_app.batch.entries import MAX_ENTRY, UNDECODED, InputEntry
from serve_app.batch.requests import BatchRequest
from serve_app.compat.runpod.job_input import JobCall, call_to, parse_job
from serve_app.errors import BadRequest

KEY_SIZE = 16


@dataclass(frozen=True, slots=True)
class BatchItem:
    line: int
    custom_id: str | None
    """None only when the entry could not be read far enough to tell."""
    key: bytes
    """A digest of the id and the request. It ties a line of the output to this item."""
    request: BatchRequest | BadRequest


def parse_item(entry: InputEntry, number: int, model: str | None) -> BatchItem:
    """`number` counts entries and not lines, so blank lines and indentation change no id."""
    custom_id = None
    try:
        fields = _fields(entry.text)
        custom_id = _take_id(fields, number)
        call = _call(fields)
        body = _batch_body(call, model)
        # Sorted for the digest alone: the order of a schema's properties steers generation.
        key = digest(_dumps([custom_id, call.route, body], orjson.OPT_SORT_KEYS))
        request = BatchRequest(call.method, call.route, body.get("model", ""), _dumps(body))
        return BatchItem(entry.line, custom_id, key, request)
    except BadRequest as fault:
        text = "".join((entry.text or "").split()).encode(errors="replace")
        return BatchItem(entry.line, custom_id, digest(b"%d %b" % (number, text)), fault)


def as_duplicate(item: BatchItem, number: int, first_line: int) -> BatchItem:
    """The error that a second use of an id becomes. It has no id, so each id appears once."""
    fault = BadRequest(
        f"The id {item.custom_id!r:.200} is already used on line {first_line}.",
        code="duplicate_custom_id",
    )
    return BatchItem(item.line, None, digest(b"%d again %b" % (number, item.key)), fault)


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:KEY_SIZE]


def _fields(text: str | None) -> dict[str, Any]:
    if text is None:
        raise BadRequest(
            f"The line is longer than {MAX_ENTRY // 2**20} MiB.", code="request_too_large"
        )
    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if UNDECODED in text:
            why = "The line is not UTF-8 text; save the file as UTF-8."
        else:
            why = f"This is not valid JSON: {error.msg}, at {text[error.pos : error.pos + 20]!r}."
        raise BadRequest(why, code="invalid_json") from None
    if not isinstance(fields, dict):
        raise BadRequest('Expected a JSON object, such as {"prompt": "..."}.')
    return {key: value for key, value in fields.items() if value is not None}


def _take_id(fields: dict[str, Any], number: int) -> str:
    for name, value in [(name, fields.pop(name, "")) for name in ("custom_id", "id")]:
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise BadRequest(f"'{name}' must be a string or a whole number.")
        if value != "":
            return str(value)
    return f"item-{number}"


def _call(fields: dict[str, Any]) -> JobCall:
    if "body" in fields and "url" in fields:
        call = call_to(fields["url"], fields["body"], ("url", "body"))
        method = fields.get("method", call.method)
        if not isinstance(method, str) or method.strip().upper() != call.method:
            raise BadRequest(f"'method' must be {call.method} for {call.route}.")
        return call
    if isinstance(fields.get("body"), dict):
        fields = fields["body"]
    if fields.keys() & {"prompt", "messages", "openai_route"}:
        return parse_job(fields)
    if isinstance(fields.get("input"), dict):
        return parse_job(fields["input"])
    if "input" in fields and "url" not in fields:
        return JobCall("POST", "/v1/embeddings", fields)
    raise BadRequest(
        "Expected 'url' and 'body', or 'prompt', 'messages' or 'input'; "
        f"found {', '.join(map(repr, fields)) or 'nothing'!s:.200}."
    )


def _batch_body(call: JobCall, model: str | None) -> dict[str, Any]:
    # A result is one whole reply, so a request for a stream gets the same text in that form.
    body = {k: v for k, v in call.body.items() if k not in ("stream", "stream_options")}
    if body.get("model") in (None, ""):
        body.pop("model", None)
        if model and call.method == "POST":
            body["model"] = model
    elif not isinstance(body["model"], str):
        raise BadRequest("'model' must be a string.")
    return body


def _dumps(value: object, option: int | None = None) -> bytes:
    try:
        return orjson.dumps(value, option=option)
    except orjson.JSONEncodeError as error:
        raise BadRequest(f"This request cannot be sent: {error}.") from None
