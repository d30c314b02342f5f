"""LangSearch's web search."""

import asyncio
import re
import time
import urllib.request
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

import aiohttp
import orjson

from serve_app.api.access.keys import is_loopback
from serve_app.compat.search.rate_limit import LONGEST_WAIT_S, Pace, limited
from serve_app.config.home import offline
from serve_app.config.variables import NO, Variables
from serve_app.errors import ConfigError, DroverError

Freshness = Literal["oneDay", "oneWeek", "oneMonth", "oneYear", "noLimit"]
URL = "https://api.langsearch.com/v1/web-search"
TIMEOUT_S = 15.0
_LARGEST_REPLY = 4 * 2**20
_LINK = re.compile(r"https?://[^\s/?#<>\"][^\s<>\"]{0,2000}", re.IGNORECASE)


class SearchFailed(DroverError):
    status = 502
    code = "search_failed"


class SearchTimeout(DroverError):
    status = 504
    code = "search_timeout"


@dataclass(frozen=True, slots=True)
class Page:
    """A stranger's text. Only `url` is checked: it is an http(s) link."""

    name: str
    url: str
    snippet: str
    summary: str


def enabled(variables: Variables) -> bool:
    wanted = variables.text("ENABLE_TOOLS", "false").lower() not in NO
    return wanted and "LANGSEARCH_API_KEY" in variables


class Search:
    def __init__(self, variables: Variables) -> None:
        self._key = variables.text("LANGSEARCH_API_KEY")
        self._url = variables.text("LANGSEARCH_URL", URL)
        self._pace = Pace()
        if not re.fullmatch(r"[!-~]+", self._key):
            raise ConfigError("set LANGSEARCH_API_KEY to a LangSearch key, with no spaces in it")
        if not _LINK.fullmatch(self._url) or re.search(r"[@?#]", self._url):
            raise ConfigError(
                f"LANGSEARCH_URL must be an http(s) URL with no password or query, such as {URL}"
            )

    async def find(
        self,
        query: str,
        count: int = 5,
        *,
        summary: bool = True,
        freshness: Freshness = "noLimit",
        peers: int = 1,
    ) -> list[Page]:
        """`peers` is the number of processes that share the key."""
        if offline():
            raise SearchFailed("DROVER_OFFLINE forbids a web search.")
        body = {"query": query, "count": count, "summary": summary, "freshness": freshness}
        for _ in range(2):
            await asyncio.sleep(self._pace.book(time.monotonic(), peers))
            status, pause_s, reply = await self._post(body)
            if status != 429:
                return _pages(status, reply)[:count]
            self._pace.hold(time.monotonic() + pause_s)
            if pause_s > LONGEST_WAIT_S:
                break
        raise limited("answered 429: this key is over its limit", pause_s)

    async def _post(self, body: dict[str, Any]) -> tuple[int, float, Any]:
        """The status, the pause that the service asks for, and its parsed reply."""
        headers = {"authorization": f"Bearer {self._key}"}
        data = bytearray()
        try:
            async with (
                asyncio.timeout(TIMEOUT_S),
                # A session's own headers would go to the proxy too.
                aiohttp.ClientSession() as session,
                # A redirect could send the key and the query anywhere.
                session.post(
                    self._url,
                    json=body,
                    headers=headers,
                    allow_redirects=False,
                    proxy=_proxy(self._url),
                ) as response,
            ):
                async for piece in response.content.iter_any():
                    data += piece
                    if len(data) > _LARGEST_REPLY:
                        raise SearchFailed("The search service's reply is too large.")
        except TimeoutError:
            raise SearchTimeout(
                f"The search service did not answer within {TIMEOUT_S:g} s."
            ) from None
        except (aiohttp.ClientError, ValueError) as error:
            raise SearchFailed(
                f"The search service could not be reached ({type(error).__name__}). "
                "Check the network, any proxy, and LANGSEARCH_URL if it is set."
            ) from None
        try:
            reply = orjson.loads(data.decode("utf-8-sig", errors="replace"))
        except orjson.JSONDecodeError:
            reply = None
        status, code = response.status, str(_at(reply, "code"))
        if status == 200 and re.fullmatch(r"[1-9][0-9]{2}", code):
            status = int(code)
        pause = response.headers.get("retry-after", "")
        return status, min(int(pause), 86400) if re.fullmatch(r"[0-9]{1,9}", pause) else 1, reply


def _proxy(url: str) -> str | None:
    """aiohttp's `trust_env` would also read ~/.netrc, whose passwords clash with the key."""
    parts = urlsplit(url)
    if is_loopback(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = urllib.request.getproxies().get(parts.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _pages(status: int, reply: Any) -> list[Page]:
    if status in (401, 403):
        raise SearchFailed(f"The search service refused LANGSEARCH_API_KEY (status {status}).")
    if status != 200:
        raise SearchFailed(f"The search service failed with status {status}.")
    found = _at(reply, "data", "webPages", "value") or []
    if not isinstance(reply, dict) or "data" not in reply or not isinstance(found, list):
        raise SearchFailed("The search service's reply is not a list of results.")
    pages: dict[str, Page] = {}
    for item in found:
        values = (_at(item, key) for key in ("name", "url", "snippet", "summary"))
        page = Page(*(value.strip() if isinstance(value, str) else "" for value in values))
        if _LINK.fullmatch(page.url) and page.url.isprintable():
            pages.setdefault(page.url, page)
    return list(pages.values())


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
