"""HTTP calls to the endpoint, marked as background work. They return failures and never raise."""

import socket
from typing import Any

import aiohttp

from serve_app.batch.requests import BatchReply, BatchRequest, Outcome, by_name, read_reply
from serve_app.jobs.endpoint import BACKGROUND, EndpointConfig

_CONNECT_S = 10
_LIST_MODELS = BatchRequest("GET", "/v1/models", "", b"")
# A reply may rightly take an hour, so only the kernel's probes notice a machine that vanished.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class HttpClient:
    """An aiohttp session for one endpoint. Create it inside the event loop."""

    def __init__(self, endpoint: EndpointConfig, timeout_s: float) -> None:
        self.url = endpoint.url
        self._timeout_s = timeout_s
        key = {"authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_socket),
            headers={"content-type": "application/json", **BACKGROUND, **key},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def call(self, request: BatchRequest, timeout_s: float | None = None) -> BatchReply:
        timeout_s = timeout_s or self._timeout_s
        try:
            async with self._session.request(
                request.method,
                self.url + request.route,
                data=aiohttp.BytesPayload(request.body) if request.method == "POST" else None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=timeout_s, sock_connect=_CONNECT_S),
            ) as response:
                return read_reply(response.status, response.headers, await response.read())
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            return BatchReply(Outcome.UNREACHABLE, code="unreachable", message=str(error))
        except TimeoutError:
            return BatchReply(
                Outcome.BROKEN, code="timeout", message=f"No reply in {timeout_s:g} s."
            )
        except (aiohttp.ClientError, OSError) as error:
            message = f"The connection broke: {error or type(error).__name__}"
            return BatchReply(Outcome.BROKEN, code="connection_lost", message=message)

    async def models(self) -> dict[str, dict[str, Any]] | None:
        return by_name((await self.call(_LIST_MODELS, _CONNECT_S)).body)


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made
