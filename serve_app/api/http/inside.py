"""A request that the ingress makes to itself for a key, with that key's limits, usage and log."""

import asyncio
from typing import NamedTuple

from starlette.types import Message

from serve_app.api.access.keys import Key
from serve_app.api.error_replies import error_body
from serve_app.api.http.endpoint import Endpoint
from serve_app.api.protocol import Route
from serve_app.api.request.service import Service


class InsideReply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


async def call_inside(
    service: Service, route: Route, key: Key, body: bytes, *, batch: bool
) -> InsideReply:
    unread: list[Message] = [{"type": "http.request", "body": body}]
    sent: list[Message] = []

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"x-drover-priority", b"batch")] if batch else []
    await Endpoint(service, route, error_body, key)({"headers": headers}, receive, send)
    start, *parts = sent
    named = {name.decode(): value.decode() for name, value in start["headers"]}
    return InsideReply(start["status"], named, b"".join(part["body"] for part in parts))
