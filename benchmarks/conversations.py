"""Workloads in which a prompt cache decides the time."""

import asyncio
import random
import statistics

from benchmarks.load import chat, session
from tests.support.api_clients import user

WORDS = "river stone cloud apple house green light water music table night paper road bird".split()  # noqa: SIM905


def words(seed, count):
    """About one token each."""
    return " ".join(random.Random(seed).choices(WORDS, k=count))


async def follow_ups(target, seed):
    """Eight conversations of four turns, two turns in flight at a time, in a shuffled order.

    Returns the later turns' cached share of what could be cached, and their mean first token.
    """
    histories = [[] for _ in range(8)]
    reusable, cached, waits = [0] * 8, [], []

    async def turn(http, number):
        history = histories[number]
        question = words(f"{seed} {number} {len(history)}", 20)
        opening = "" if history else f"Document {seed}.{number}: {words(f'{seed} {number}', 800)}\n"
        history += user(opening + question)
        reply = await chat(http, target, history, 40, ignore_eos=True)
        history.append({"role": "assistant", "content": reply.text})
        if reusable[number]:
            hit = reply.usage["prompt_tokens_details"]["cached_tokens"]
            cached.append((min(hit, reusable[number]), reusable[number]))
            waits.append(reply.first_token_s)
        reusable[number] = reply.usage["total_tokens"]

    async def client(http, numbers):
        for number in numbers:
            await turn(http, number)

    shuffler = random.Random(seed)
    async with session() as http:
        for _ in range(4):
            numbers = iter(shuffler.sample(range(8), 8))
            await asyncio.gather(client(http, numbers), client(http, numbers))
    hits, possible = map(sum, zip(*cached, strict=True))
    return 100 * hits / possible, statistics.mean(waits)


class LongConversation:
    def __init__(self, target, seed):
        self._target, self._history = target, user(f"Document {seed}: {words(seed, 2000)}")

    async def prompt_s(self):
        """Takes one more turn, and returns the engine's time for its prompt."""
        async with session() as http:
            reply = await chat(http, self._target, self._history, 8)
        self._history += [{"role": "assistant", "content": reply.text}, *user("Go on.")]
        return reply.timings["prompt_ms"] / 1000
