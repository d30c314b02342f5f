"""The lines of a batch's output, in OpenAI's format."""

import json
import re
from typing import Any, NamedTuple

import orjson

from serve_app.batch.items import BatchItem
from serve_app.batch.requests import BatchReply, Outcome

VERSION = 1
# Each line's `id` holds the format's version and its request's digest, so resuming needs
# no state file beside the output.
_ID = re.compile(r"batch_req_drover(\d{1,9})_(.*)")
_KEY = re.compile(r"[0-9a-f]{32}")
_START = b'{"id":"batch_req_drover%d_' % VERSION


class ResultLine(NamedTuple):
    version: int
    key: bytes
    custom_id: str | None
    failed: bool


def result_line(item: BatchItem, reply: BatchReply) -> bytes:
    response: dict[str, Any] | None = None
    error = None
    if reply.status:
        response = {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body}
    if reply.outcome is not Outcome.DONE:
        message = f"line {item.line}: {reply.message}"
        error = {"code": reply.code, "message": message, "line": item.line}
    line = {
        "id": f"batch_req_drover{VERSION}_{item.key.hex()}",
        "custom_id": item.custom_id,
        "response": response,
        "error": error,
    }
    # Some readers, Python's splitlines among them, end a line at these characters too.
    data = orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
    if not data.isascii():
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data


def read_result(line: bytes) -> ResultLine | None:
    """None unless `drover batch` wrote this line, whole."""
    try:
        fields = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        return None
    if not isinstance(fields, dict) or not isinstance(name := fields.get("id"), str):
        return None
    if not (match := _ID.fullmatch(name)):
        return None
    version, custom_id = int(match[1]), fields.get("custom_id")
    if version <= VERSION and not isinstance(custom_id, str | None):
        return None
    key = bytes.fromhex(match[2]) if _KEY.fullmatch(match[2]) else b""
    return ResultLine(version, key, custom_id, fields.get("error") is not None)


def is_torn(tail: bytes, *, first: bool) -> bool:
    """Whether the end of a file is a result line that a crash cut short."""
    # After a power cut, blocks that were never written read as zeros.
    written, _, rest = tail.partition(b"\0")
    if tail.endswith((b"\n", b"\r")) or tail.count(_START) > 1 or (first and not written):
        return False
    # UTF-16 and binary files have zeros too, and with no earlier line nothing says this is ours.
    if first and len(written) < len(_START) and rest.strip(b"\0"):
        return False
    if not _START.startswith(written[: len(_START)]):
        return False
    try:
        json.JSONDecoder().raw_decode(written.decode("latin-1"))
    except (ValueError, RecursionError):
        return True
    # The object is closed, so only its line end can have been lost.
    return read_result(written) is not None
