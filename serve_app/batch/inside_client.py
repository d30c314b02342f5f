"""The `Client` of a batch that runs in the ingress."""

from typing import Any

from serve_app.api.http.inside import call_inside
from serve_app.api.protocol import Route
from serve_app.api.protocols.openai import models
from serve_app.api.request.service import Service
from serve_app.batch.requests import BatchReply, BatchRequest, Outcome, by_name, read_reply
from serve_app.errors import TOKENS_USED_UP, TooManyRequests


class InsideClient:
    """Each call is checked against the key as it is then, and raises if that has been revoked."""

    url = "this server"

    def __init__(self, service: Service, owner: str, route: Route) -> None:
        self._service, self._owner, self._route = service, owner, route

    async def call(self, request: BatchRequest) -> BatchReply:
        if request.route != self._route.path:
            message = f"'url' must be the batch's endpoint, {self._route.path}."
            return BatchReply(Outcome.INVALID, code="invalid_url", message=message)
        key = self._service.keys.owner(self._owner)
        raw = await call_inside(self._service, self._route, key, request.body, batch=True)
        if (reply := read_reply(*raw)).code == TOKENS_USED_UP:
            # The batch is put aside, so that it does not hold a worker until midnight.
            raise TooManyRequests(reply.message, retry_after_s=float(raw.headers["retry-after"]))
        return reply

    async def models(self) -> dict[str, dict[str, Any]] | None:
        return by_name(models.listing(self._service.catalog(self._service.keys.owner(self._owner))))
