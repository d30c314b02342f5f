"""Each measure, against whichever server it is given."""

import asyncio
import time

from benchmarks import load

STUB_RATE = 100


def relay(results, server, instant, paced):
    results.add(
        "first token on the stub, ms", server, asyncio.run(load.idle_first_token_ms(instant))
    )
    for streams in (64, 256, 640):
        share = asyncio.run(load.delivered_percent(paced, streams, STUB_RATE))
        results.add(f"{streams} streams x {STUB_RATE} tokens/s, % delivered", server, share)
        asyncio.run(load.first_token_s(paced))  # Waits out the backlog.


async def slot_gap_ms(target, requests=64):
    """With one slot and a queue, the time for each request in which the engine computed nothing."""
    numbers = iter(range(requests))

    async def client(http):
        replies = [await load.chat(http, target, load.story(n), 4) for n in numbers]
        return sum(r.timings["prompt_ms"] + r.timings["predicted_ms"] for r in replies)

    async with load.session() as http:
        began = time.perf_counter()
        computing_ms = sum(await asyncio.gather(*(client(http) for _ in range(16))))
        return (1000 * (time.perf_counter() - began) - computing_ms) / requests
