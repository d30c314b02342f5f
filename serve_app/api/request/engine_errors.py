"""The engine's failures, as Drover's errors."""

import re
from typing import Any

import orjson

from serve_app.api.body import Json
from serve_app.config.model import DEFAULT_CONTEXT, ModelConfig
from serve_app.errors import BadRequest, DroverError, EngineLost

TEMPLATE_REFUSED = "template_refused"
REPLACEMENT = "\ufffd"

_TEMPLATE = re.compile(r"Jinja Exception: (.*)|While executing .*\nError: (.*)", re.DOTALL)
_TOO_LONG = re.compile(r"input \((\d+) tokens\) is (?:too large|larger)")
# This message goes on to quote the model's output, whose words must not be taken for the engine's.
_UNPARSED = re.compile(
    r"Failed to parse input at pos \d+|The model produced output that does not match"
)
# The engine's own grammar for tool calls met a token that it had not foreseen.
_STUCK = "empty grammar stack"
# What the engine answers with a 500 although the request is at fault.
_MISTAKE = re.compile(
    r"json\.exception\.type_error|json_schema|JSON schema|grammar|Failed to parse (messages|tool)"
    r"|Failed to (load|download) image|Failed to tokenize|base64|is not supported|must (be|not)",
    re.IGNORECASE,
)


class StrayByte(DroverError):
    """The model wrote bytes that are not UTF-8, at which older engines give up."""

    code = "engine_error"


class ContextExceeded(BadRequest):
    code = "context_length_exceeded"
    share = 1.0
    """The part of the input that the context holds."""


class UnparsedOutput(DroverError):
    """The reply, with any prefill before it, does not have the form that its template expects."""

    code = "engine_error"


def parse_reply(data: bytes) -> Json:
    try:
        # A model can end in the middle of a character.
        reply: Json = orjson.loads(data if data.isascii() else data.decode(errors="replace"))
    except orjson.JSONDecodeError:
        raise DroverError("The engine's reply is not JSON.", code="engine_error") from None
    return reply


def from_engine(status: int, reply: Any, context: int, config: ModelConfig) -> DroverError:
    """The error that an engine's reply, parsed or not, stands for."""
    if isinstance(reply, bytes):
        try:
            reply = orjson.loads(reply)
        except orjson.JSONDecodeError:
            reply = reply.decode(errors="replace")
    detail = reply.get("error", reply) if isinstance(reply, dict) else reply
    if not isinstance(detail, dict):
        detail = {"message": detail}
    if isinstance(detail.get("code"), int):
        status = detail["code"]
    message = str(detail.get("message") or f"status {status}")
    if "n_prompt_tokens" in detail:
        return _context_exceeded(detail.get("n_ctx") or context, detail["n_prompt_tokens"], config)
    if _UNPARSED.match(message):
        if REPLACEMENT in message:
            return StrayByte(
                "The model wrote bytes that are not UTF-8, and this build of llama.cpp stops at "
                "them. Send the request again, or use a newer build."
            )
        return UnparsedOutput(f"The engine failed: {message[:1000]}")
    if match := _TOO_LONG.search(message):
        return _context_exceeded(context, int(match[1]), config)
    if match := _TEMPLATE.search(message):
        cause = (match[1] or match[2]).removeprefix("Jinja Exception: ")[:1000]
        return BadRequest(
            f"The model's chat template refused these messages: {cause}",
            code=TEMPLATE_REFUSED,
            param="messages",
        )
    message = message.rpartition("Automatic parser generation failed: ")[2][:1000]
    if status == 503:
        return EngineLost(f"The engine is not ready: {message}", code="engine_restarting")
    if status in (400, 413, 422, 501) or (_MISTAKE.search(message) and _STUCK not in message):
        return BadRequest(f"The engine refused this request: {message}")
    return DroverError(f"The engine failed: {message}", code="engine_error")


def _context_exceeded(limit: int, tokens: int, config: ModelConfig) -> BadRequest:
    by_default = config.context is None and config.total_context is None
    remedy = ", or set `context: auto` in the model's config" * (
        by_default and limit >= DEFAULT_CONTEXT
    )
    error = ContextExceeded(
        f"This model's maximum context length is {limit} tokens. However, your request has "
        f"{tokens} input tokens. Please reduce the length of the input{remedy}."
    )
    error.share = limit / max(1, tokens)
    return error
