"""One streaming client, used alike against every server."""

import asyncio
import contextlib
import statistics
import time
from dataclasses import dataclass

import aiohttp
import httpx
import orjson

from tests.support.api_clients import CHAT, user
from tests.support.cluster import KEY


@dataclass(frozen=True)
class Target:
    url: str
    model: str


@dataclass
class Reply:
    first_token_s: float
    text: str
    usage: dict
    timings: dict


@contextlib.asynccontextmanager
async def session():
    async with aiohttp.ClientSession(
        # llama-server hangs up after a stream, so every server gets a new connection each time.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"authorization": f"Bearer {KEY}", "content-type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=600),
    ) as http:
        yield http


def post(http, target, messages, tokens, **more):
    body = {"model": target.model, "messages": messages, "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}} | more
    return http.post(f"{target.url}/v1/chat/completions", data=orjson.dumps(body))


async def chat(http, target, messages, tokens, **more):
    began, reply = time.perf_counter(), Reply(0.0, "", {}, {})
    async with post(http, target, messages, tokens, **more) as response:
        assert response.status == 200, await response.text()
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            event = orjson.loads(line[6:])
            assert "error" not in event, event
            reply.usage = event.get("usage") or reply.usage
            reply.timings = event.get("timings") or reply.timings
            if text := "".join(c["delta"].get("content") or "" for c in event["choices"]):
                reply.first_token_s = reply.first_token_s or time.perf_counter() - began
                reply.text += text
    return reply


def story(number):
    return user(f"{number}. Write a very long story about a lighthouse keeper.")


async def tokens_per_second(target, concurrency, requests, tokens=64, first=0):
    """`first` numbers the prompts. Whether a server has a repeated one cached is luck."""
    numbers = iter(range(first, first + requests))

    async def client(http):
        replies = [await chat(http, target, story(n), tokens) for n in numbers]
        return sum(reply.usage["completion_tokens"] for reply in replies)

    async with session() as http:
        await chat(http, target, story(-1 - first), 4)
        began = time.perf_counter()
        generated = await asyncio.gather(*(client(http) for _ in range(concurrency)))
        return sum(generated) / (time.perf_counter() - began)


async def unstreamed_tokens_per_second(target, bodies, concurrency):
    waiting = iter(bodies)

    async def client(http):
        generated = 0
        for body in waiting:
            async with http.post(f"{target.url}/v1/chat/completions", json=body) as response:
                generated += (await response.json())["usage"]["completion_tokens"]
        return generated

    async with session() as http:
        began = time.perf_counter()
        generated = await asyncio.gather(*(client(http) for _ in range(concurrency)))
        return sum(generated) / (time.perf_counter() - began)


async def idle_first_token_ms(target, requests=150):
    times = []
    async with session() as http:
        for _ in range(requests):
            times.append((await chat(http, target, user("Hello"), 2)).first_token_s)
            await asyncio.sleep(0.01)
    return 1000 * statistics.median(times[30:])


async def first_token_s(target):
    async with session() as http:
        return (await chat(http, target, user("Hello"), 1)).first_token_s


def first_answer(launcher, url):
    """Waits until a server that is starting answers for the model `chat`."""
    body = {"model": "chat", "messages": user("Hello"), "max_tokens": 1}
    with httpx.Client(trust_env=False, timeout=900) as http:
        while launcher.poll() is None:
            with contextlib.suppress(httpx.TransportError):
                if http.post(url + CHAT, json=body).is_success:
                    return
            time.sleep(0.1)
    raise RuntimeError(f"{launcher.args[0]} ended before it answered")


async def delivered_percent(target, streams, rate, lead_s=2, seconds=5):
    """The share of the offered tokens that arrives in a window, once the streams have begun."""
    lines = 0

    async def stream(http, number):
        nonlocal lines
        async with post(http, target, story(number), rate * (lead_s + seconds + 2)) as response:
            assert response.status == 200, await response.text()
            async for chunk in response.content.iter_any():
                lines += chunk.count(b"\n")

    async with session() as http, asyncio.TaskGroup() as group:
        running = [group.create_task(stream(http, number)) for number in range(streams)]
        await asyncio.sleep(lead_s)
        before, began = lines, time.perf_counter()
        await asyncio.sleep(seconds)
        # The stub sends each token as one event of two lines.
        share = (lines - before) / 2 / (streams * rate * (time.perf_counter() - began))
        for task in running:
            task.cancel()
    return 100 * share
