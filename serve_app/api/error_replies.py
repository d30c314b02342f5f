"""An error as an HTTP reply. The body has OpenAI's shape, unless a protocol brings its own."""

import math

from serve_app.api.body import Json
from serve_app.errors import TOKENS_USED_UP, DroverError

FAILOVER_EXHAUSTED = "failover_exhausted"
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: DroverError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, usual)
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def error_headers(error: DroverError) -> dict[str, str]:
    headers = {}
    if error.status == 429 or error.retry_after_s is not None:
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s or 1)))
    if error.status == 401:
        headers["www-authenticate"] = "Bearer"
    if error.code in (FAILOVER_EXHAUSTED, TOKENS_USED_UP):
        # The SDKs would otherwise send it twice more, which can only fail or crash more engines.
        headers["x-should-retry"] = "false"
    return headers
