"""A route served over HTTP: key first, then the body, then a reply or a stream."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, aclosing, suppress
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from serve_app.api.access.keys import Key
from serve_app.api.body import Json, parse_body, too_large
from serve_app.api.error_replies import error_headers
from serve_app.api.http.connection import Connection
from serve_app.api.http.headers import Headers, new_record, secrets_in, session_in
from serve_app.api.protocol import Route, Stream
from serve_app.api.request.record import CLIENT_LEFT, RequestRecord
from serve_app.api.request.service import Service
from serve_app.api.request.stages import ApiRequest
from serve_app.errors import BadRequest, BodyTimeout, DroverError

logger = logging.getLogger("drover.ingress")
_H2C = (
    "The body is empty. Serve's proxy may have dropped it because of 'Upgrade: h2c'; set the "
    "client to HTTP/1.1, or see 'HTTP/2 upgrades' in Drover's docs/api.md."
)


def caller(request: Request) -> Key:
    """The key of a request to a plain Starlette route. Raises Unauthorized."""
    service: Service = request.app.state.service
    return service.keys.identify(secrets_in(dict(request.scope["headers"])))


class Endpoint:
    """The ASGI app of one route."""

    def __init__(
        self,
        service: Service,
        route: Route,
        render_error: Callable[[DroverError], Json],
        key: Key | None = None,
    ) -> None:
        """With a `key`, every request is that key's."""
        self._key = key
        self._service = service
        self._route = route
        self._render_error = render_error
        self._limits = service.config.limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        record, arrived = new_record(headers, self._route.path), time.monotonic()
        client = Connection(receive, send, record, self._limits.client_timeout_s)
        try:
            await self._answer(headers, receive, client, record, arrived)
        except (ClientDisconnect, OSError, asyncio.CancelledError) as error:
            record.status, record.code = CLIENT_LEFT, "client_left"
            # Only the cancellation that the connection itself asked for ends here.
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and (
                not (client.left and task) or task.uncancel()
            ):
                raise
        finally:
            client.close()
            record.duration_s = time.monotonic() - arrived
            self._service.report(record)

    async def _answer(
        self,
        headers: Headers,
        receive: Receive,
        client: Connection,
        record: RequestRecord,
        arrived: float,
    ) -> None:
        service = self._service
        result: Json | Stream | None = None
        try:
            # The request's place is given back before the last bytes go out, since a client may
            # send its next request as soon as it has them.
            with ExitStack() as cleanup:
                key = self._key or service.keys.identify(secrets_in(headers))
                record.key = key.name
                client.limit_headers = partial(service.limit_headers, key, record)
                service.take_quota(key, arrived)
                cleanup.callback(service.quotas.give_back, key)
                body = parse_body(await self._read(headers, receive, cleanup), self._limits)
                client.watch()
                request = ApiRequest(
                    service, key, record, cleanup, arrived, client.ignored, session_in(headers)
                )
                result = await self._route.handle(request, body)
                if isinstance(result, Stream):
                    client.open_stream(result.renderer, service.config.keepalive_s)
                    async with aclosing(result.chunks) as chunks:
                        async for chunk in chunks:
                            await client.write(chunk)
            await (client.end() if isinstance(result, Stream) else client.reply(200, result, {}))
        except ClientDisconnect:
            raise
        except Exception as cause:
            error = _explained(cause, record.request_id)
            record.status, record.code = error.status, error.code
            if client.streaming and isinstance(result, Stream):
                await client.end(result.renderer.stream_error(error))
            else:
                await client.reply(error.status, self._shape(error, headers), error_headers(error))

    def _shape(self, error: DroverError, headers: Headers) -> Json:
        body = self._render_error(error)
        if headers.get(b"user-agent", b"").startswith(b"llm-ls"):
            # That client shows an error only in this form.
            detail = {"loc": error.param or "body", "msg": error.message, "type": error.code}
            body["detail"] = [detail]
        return body

    async def _read(self, headers: Headers, receive: Receive, cleanup: ExitStack) -> bytearray:
        limits = self._limits
        with suppress(ValueError):
            if int(headers.get(b"content-length", b"0")) > limits.max_body:
                raise too_large(limits)
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise BadRequest("Compressed bodies are not supported. Send plain JSON.")
        data = bytearray()
        try:
            async with asyncio.timeout(limits.client_timeout_s):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    part = message.get("body", b"")
                    if len(data) + len(part) > limits.max_body:
                        raise too_large(limits)
                    self._service.buffer(len(part))
                    data += part
                    if not message.get("more_body"):
                        if not data and headers.get(b"upgrade") == b"h2c":
                            raise BadRequest(_H2C, code="invalid_json")
                        return data
        except TimeoutError:
            raise BodyTimeout(
                f"The body did not arrive within {limits.client_timeout_s:g} s "
                "(limits.client_timeout_s)."
            ) from None
        finally:
            cleanup.callback(self._service.buffer, -len(data))


def _explained(error: Exception, request_id: str) -> DroverError:
    if isinstance(error, DroverError):
        return error
    logger.error("Request %s failed", request_id, exc_info=error)
    return DroverError(f"Drover failed on request {request_id}. The server's log has the cause.")
