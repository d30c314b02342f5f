"""A request's bytes turned into a JSON object, within the stated limits."""

import json
import re
from itertools import accumulate
from typing import Any

import orjson

from serve_app.config.ingress import Limits
from serve_app.errors import BadRequest, TooLarge

Json = dict[str, Any]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_STRING = re.compile(rb'"[^"]*"')
_HALF_CHARACTER = re.compile(
    rb"(?i)\\u(?:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})"
)
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def parse_body(data: bytes | bytearray, limits: Limits) -> Json:
    try:
        # `curl -d @file` sends a file however it was saved.
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        _check_structure(data, limits)
        body = loads(data)
    except (orjson.JSONDecodeError, UnicodeError) as error:
        raise BadRequest(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(body, dict):
        raise BadRequest("The body must be a JSON object.", code="invalid_json")
    return body


def loads(data: bytes | bytearray) -> Any:
    """JavaScript clients cut strings inside surrogate pairs. Such a half becomes U+FFFD."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    return orjson.loads(_HALF_CHARACTER.sub(rb"\\ufffd", data.replace(b"\\\\", b"\\u005c")))


def too_large(limits: Limits) -> TooLarge:
    return TooLarge(f"The body is larger than {limits.max_body} bytes (limits.max_body).")


def _check_structure(data: bytes | bytearray, limits: Limits) -> None:
    """Judge the size of the parsed form before it exists: `{},` grows thirtyfold."""
    if len(data) <= limits.max_values and data.count(b"[") + data.count(b"{") <= limits.max_depth:
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = bytes(data.translate(None, _NOT_STRUCTURE))
    # A value and its name have at most four quotes, and two brackets and a comma.
    if marks.count(b'"') <= 4 * limits.max_values:
        marks = _STRING.sub(b"", marks.replace(b'""', b""))
        brackets = marks.translate(_STEPS, b',"')
        if max(marks.count(b","), len(brackets) // 2) <= limits.max_values:
            _check_depth(brackets, limits)
            return
    raise TooLarge(f"The body has more than {limits.max_values} JSON values (limits.max_values).")


def _check_depth(steps: bytes, limits: Limits) -> None:
    if max(accumulate(memoryview(steps).cast("b")), default=0) > limits.max_depth:
        raise BadRequest(
            f"The body is nested more than {limits.max_depth} levels deep (limits.max_depth).",
            code="too_deep",
        )
