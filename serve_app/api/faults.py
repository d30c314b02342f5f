"""Errors in each client's shape, and the engine's errors in Drover's words."""

import logging
import math
import re
from typing import Any

import orjson

from serve_app.api.http.body import Json
from serve_app.errors import BadRequest, DroverError, EngineLost

logger = logging.getLogger(__name__)

TEMPLATE_REFUSED = "template_refused"
GAVE_UP = "failover_exhausted"
REPLACEMENT = "\ufffd"

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_TEMPLATE = re.compile(r"Jinja Exception: (.*)|While executing .*\nError: (.*)", re.DOTALL)
_TOO_LONG = re.compile(r"input \((\d+) tokens\) is (?:too large|larger)")
# These go on to quote the model's output, whose words must not be taken for the engine's.
_UNPARSED = re.compile(r"Failed to parse input at pos \d+")
# The engine's own grammar for tool calls met a token that it had not foreseen.
_STUCK = "empty grammar stack"
# What the engine answers with a 500 although the request is at fault.
_MISTAKE = re.compile(
    r"json\.exception\.type_error|json_schema|JSON schema|grammar|Failed to parse (messages|tool)"
    r"|Failed to (load|download) image|Failed to tokenize|base64|is not supported|must (be|not)",
    re.IGNORECASE,
)


class BodyTimeout(DroverError):
    status = 408
    code = "request_timeout"


class WrongMethod(DroverError):
    status = 405
    code = "method_not_allowed"


class StrayByte(DroverError):
    """The model wrote bytes that are not UTF-8, at which older engines give up."""

    code = "engine_error"


def openai_error(error: DroverError) -> Json:
    if error.status in (401, 403, 429):
        kind = _TYPES[error.status]
    else:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def anthropic_error(error: DroverError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = error.message
    if error.code == "context_length_exceeded":
        # Anthropic's clients compact the conversation when they see these words.
        message = f"prompt is too long: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def llm_ls_detail(error: DroverError) -> Json:
    return {"detail": [{"loc": error.param or "body", "msg": error.message, "type": error.code}]}


def error_headers(error: DroverError) -> dict[str, str]:
    headers = {}
    if error.status == 429 or error.retry_after_s is not None:
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s or 1)))
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    if error.code == GAVE_UP:
        # The SDKs would otherwise send a request that crashes engines twice more.
        headers["x-should-retry"] = "false"
    return headers


def explained(error: Exception, request_id: str) -> DroverError:
    if isinstance(error, DroverError):
        return error
    logger.error("Request %s failed", request_id, exc_info=error)
    return DroverError(f"Drover failed on request {request_id}. The server's log has the cause.")


def from_engine(status: int, reply: Any, context: int) -> DroverError:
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
        return context_exceeded(detail.get("n_ctx") or context, detail["n_prompt_tokens"])
    if _UNPARSED.match(message):
        if REPLACEMENT in message:
            return StrayByte(
                "The model wrote bytes that are not UTF-8, and this build of llama.cpp stops at "
                "them. Send the request again, or use a newer build."
            )
        return DroverError(f"The engine failed: {message[:1000]}", code="engine_error")
    if match := _TOO_LONG.search(message):
        return context_exceeded(context, int(match[1]))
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


def context_exceeded(limit: int, tokens: int) -> BadRequest:
    return BadRequest(
        f"This model's maximum context length is {limit} tokens. However, your request has "
        f"{tokens} input tokens. Please reduce the length of the input.",
        code="context_length_exceeded",
    )
