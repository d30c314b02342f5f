"""A route served over HTTP: key first, then the body, then a reply or a stream."""

import asyncio
import re
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from serve_app.api import faults
from serve_app.api.http.body import Json, parse_body, too_large
from serve_app.api.http.connection import Connection
from serve_app.api.job import Job
from serve_app.api.record import CLIENT_LEFT
from serve_app.api.route import Route, Stream
from serve_app.api.service import Service
from serve_app.errors import BadRequest, DroverError

Headers = dict[bytes, bytes]
_SANE_ID = re.compile(rb"[A-Za-z0-9_.:/+=@-]{1,128}")


def secrets_in(headers: Headers) -> list[bytes]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    found = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
    return [secret.strip() for secret in found if secret.strip()]


class Endpoint:
    """An ASGI app."""

    def __init__(self, service: Service, route: Route) -> None:
        self._service = service
        self._route = route
        self._limits = service.config.limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        own_id = headers.get(b"x-request-id", b"")
        request_id = own_id.decode() if _SANE_ID.fullmatch(own_id) else ""
        background = headers.get(b"x-drover-priority", b"").strip().lower() == b"batch"
        with self._service.job(self._route.path, request_id, background=background) as job:
            client = Connection(receive, send, job.record, self._limits.client_timeout_s)
            try:
                await self._answer(job, headers, receive, client)
                return
            except (ClientDisconnect, OSError):
                pass
            except asyncio.CancelledError:
                task = asyncio.current_task()
                if not (client.left and task) or task.uncancel():
                    raise
            finally:
                client.close()
            job.record.status, job.record.code = CLIENT_LEFT, "client_left"

    async def _answer(
        self, job: Job, headers: Headers, receive: Receive, client: Connection
    ) -> None:
        result: Json | Stream | None = None
        try:
            self._service.charge(job, self._service.keys.identify(secrets_in(headers)))
            body = parse_body(await self._read(job, headers, receive), self._limits)
            client.watch()
            result = await self._route.handle(job, body)
            if not isinstance(result, Stream):
                job.held.close()
                await client.reply(200, result, {})
                return
            client.keep_alive(self._service.config.keepalive_s)
            async with aclosing(result.chunks) as chunks:
                async for chunk in chunks:
                    await client.write(chunk)
            job.held.close()
            await client.end()
        except ClientDisconnect:
            raise
        except Exception as cause:
            error = faults.explained(cause, job.record.request_id)
            job.record.status, job.record.code = error.status, error.code
            job.held.close()
            if client.streaming and isinstance(result, Stream):
                await client.end(result.error_event(error))
            else:
                shaped = self._shape(error, headers)
                await client.reply(error.status, shaped, faults.error_headers(error))

    def _shape(self, error: DroverError, headers: Headers) -> Json:
        body = self._route.error_body(error)
        if headers.get(b"user-agent", b"").startswith(b"llm-ls"):
            body |= faults.llm_ls_detail(error)
        return body

    async def _read(self, job: Job, headers: Headers, receive: Receive) -> bytearray:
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
                        return data
        except TimeoutError:
            raise faults.BodyTimeout(
                f"The body did not arrive within {limits.client_timeout_s:g} s "
                "(limits.client_timeout_s)."
            ) from None
        finally:
            job.held.callback(self._service.buffer, -len(data))
