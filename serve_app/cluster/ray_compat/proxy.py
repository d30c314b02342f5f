"""Which proxy Serve uses, and changes to the uvicorn that its own HTTP servers run."""

import asyncio

from uvicorn import Server
from uvicorn.config import HTTP_PROTOCOLS

_TICK_S = 0.5


def use_h11() -> None:
    """uvicorn's usual parser drops the body of a request that offers HTTP/2, as Java's do."""
    HTTP_PROTOCOLS["auto"] = HTTP_PROTOCOLS["h11"]


def tick_less_often() -> None:
    """uvicorn wakes ten times a second, only to see whether to stop and to renew its date."""

    async def main_loop(self: Server) -> None:
        while not await self.on_tick(0):
            await asyncio.sleep(_TICK_S)

    if hasattr(Server, "on_tick"):
        Server.main_loop = main_loop  # type: ignore[method-assign]


def is_haproxy() -> bool:
    """Whether this node's Serve uses HAProxy."""
    from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY

    return bool(RAY_SERVE_ENABLE_HA_PROXY)
