"""Parses requests with schemas or a grammar in threads, since that can take seconds."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from serve_app.api.body import Json

Result = TypeVar("Result")

_HOLD_SCHEMAS = (
    *("tools", "functions", "response_format", "json_schema", "grammar", "format", "text"),
    *("output_config", "output_format", "parameters", "options"),
)
# A slow request then delays no other. With many more threads, the event loop would seldom run.
_THREADS = ThreadPoolExecutor(4, "parse")


async def parsed(body: Json, parse: Callable[[], Result]) -> Result:
    # Responses' input items can bring tools too.
    if any(map(body.get, _HOLD_SCHEMAS)) or isinstance(body.get("input"), list):
        return await asyncio.get_running_loop().run_in_executor(_THREADS, parse)
    return parse()
