"""What the first request after the warm-up costs, against later ones."""

import asyncio
import statistics

import psutil

from tests.support import assets
from tests.support.engines import ask, chat, make_plan, running

STARTS = 5


def measure(results):
    plan = make_plan(assets.binary(), assets.gguf(assets.CHAT))
    ratio = statistics.median(asyncio.run(first_over_later(plan)) for _ in range(STARTS))
    results.add("first request's CPU time, times a later one's", "Drover", ratio, most=1.5)


async def first_over_later(plan):
    async with running(plan) as supervisor:
        process, costs = psutil.Process(supervisor.snapshot().pid), []
        for animal in ("fox", "dog", "cat", "hen"):
            prompt = f"The {animal} ran over the hill and far away. " * 3
            # CPU time, which other work on the machine stretches less than wall-clock time.
            before = sum(process.cpu_times()[:2])
            await ask(supervisor, chat(prompt, cache_prompt=False))
            costs.append(sum(process.cpu_times()[:2]) - before)
    return costs[0] / statistics.median(costs[1:])
