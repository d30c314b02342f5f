"""Errors that carry an HTTP status and a code. Their messages are written for users."""

from typing import Any

TOKENS_USED_UP = "token_limit_exceeded"


class DroverError(Exception):
    """Something Drover can explain: what was wrong, where, and what to do next."""

    status = 500
    code = "internal_error"

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.param = param
        self.retry_after_s = retry_after_s

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors cross process boundaries, and the default would drop the keyword fields.
        return type(self), (self.message,), self.__dict__


class ConfigError(DroverError):
    """A setting is wrong. Trying again cannot help."""

    code = "invalid_config"


class ModelError(DroverError):
    """A model's files could not be found, fetched, converted or verified."""

    status = 503
    code = "model_unavailable"


class DoesNotFit(ModelError):
    """A model needs more memory than this node or its GPUs have."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed
        """Bytes of a node's own memory."""


class EngineError(DroverError):
    """llama-server could not be found, installed or started."""

    status = 503
    code = "engine_unavailable"


class EngineLost(DroverError):
    """The engine, replica or node went away under a request, which another may serve."""

    status = 503
    code = "engine_lost"
    replica = ""
    """Which one, where that is known."""


class Interrupted(EngineLost):
    """The engine was restarted because a request stalled it. That is not held against this one."""


class Suspected(Interrupted):
    """This is one of several requests that may have stalled the engine."""


class EngineStalled(DroverError):
    """This request stalled an engine, and would stall the next."""

    status = 400
    code = "engine_stalled"


class Paused(DroverError):
    """A reply gave up its slot. The ingress continues it, so no client sees this."""


class Discarded(Paused):
    """A whole reply that can't be continued gave up its slot. The ingress starts it again."""


class ModelChanged(DroverError):
    """A reply was begun on weights or a template that an update has replaced."""

    status = 503
    code = "model_changed"


class Unavailable(DroverError):
    """No replica took the request in time, or the model failed to start."""

    status = 503
    code = "model_unavailable"


class StorageDown(DroverError):
    """The database, or the folder of stored files, can't be used now."""

    status = 503
    code = "storage_unavailable"


class BadRequest(DroverError):
    status = 400
    code = "invalid_request"


class Unauthorized(DroverError):
    status = 401
    code = "invalid_api_key"


class Forbidden(DroverError):
    status = 403
    code = "model_not_allowed"


class NotFound(DroverError):
    status = 404
    code = "not_found"


class WrongMethod(DroverError):
    status = 405
    code = "method_not_allowed"


class BodyTimeout(DroverError):
    status = 408
    code = "request_timeout"


class TooLarge(DroverError):
    status = 413
    code = "request_too_large"


class TooManyRequests(DroverError):
    status = 429
    code = "rate_limit_exceeded"
