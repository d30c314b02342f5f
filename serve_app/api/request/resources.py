"""A request about something that is stored or configured. It wakes no model."""

import asyncio
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import Message

from serve_app.api.access.keys import Key
from serve_app.api.body import Json, parse_body
from serve_app.api.request.service import Service
from serve_app.database.rows import Page
from serve_app.errors import BadRequest, BodyTimeout, TooLarge

_LARGEST_JSON = 2**20


@dataclass(frozen=True)
class ResourceRequest:
    service: Service
    key: Key
    http: Request

    @property
    def id(self) -> str:
        """The path's `{id}`."""
        return str(self.http.path_params["id"])

    def query(self, name: str) -> str:
        return self.http.query_params.get(name, "")

    def number(self, name: str, default: int, low: int, high: int) -> int:
        text = self.query(name) or str(default)
        digits = text.removeprefix("-")
        if not (digits.isdecimal() and len(digits) < 12 and low <= int(text) <= high):
            raise BadRequest(f"'{name}' must be a whole number from {low} to {high}.", param=name)
        return int(text)

    def page(self, default: int, most: int) -> Page:
        if (order := self.query("order") or "desc") not in ("asc", "desc"):
            raise BadRequest("'order' must be asc or desc.", param="order")
        if not (after := self.query("after")).isprintable():
            raise BadRequest("'after' must be an id.", param="after")
        return Page(after, self.number("limit", default, 1, most), order == "desc")

    def limited(self, most: int, too_large: TooLarge) -> Request:
        """The request, whose body may have `most` bytes, and may not stall."""
        timeout_s, seen = self.service.config.limits.client_timeout_s, 0
        stated = self.http.headers.get("content-length", "")
        if stated.isdecimal() and int(stated) > most:
            raise too_large

        async def receive() -> Message:
            nonlocal seen
            try:
                async with asyncio.timeout(timeout_s):
                    message = await self.http.receive()
            except TimeoutError:
                raise BodyTimeout(
                    f"No more of the body came for {timeout_s:g} s (limits.client_timeout_s)."
                ) from None
            if (seen := seen + len(message.get("body", b""))) > most:
                raise too_large
            return message

        return Request(self.http.scope, receive)

    async def json(self) -> Json:
        too_large = TooLarge(f"The body is larger than {_LARGEST_JSON} bytes.")
        data = await self.limited(_LARGEST_JSON, too_large).body()
        return parse_body(data, self.service.config.limits)


def as_list(found: list[Json], page: Page) -> Json:
    """OpenAI's list, from up to one entry more than the page holds."""
    data = found[: page.limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(found) > page.limit}
    return {"object": "list", "data": data} | ends
