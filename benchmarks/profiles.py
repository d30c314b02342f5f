"""The engine settings behind the profiles, each against the engine's defaults, without Ray."""

import argparse
import asyncio
import os
import time
from itertools import pairwise
from pathlib import Path

from benchmarks import load, rivals
from benchmarks.conversations import words
from benchmarks.results import Results
from tests.support import assets

SETTINGS = {
    "defaults": ("", {}),
    "batch 128": ("-b 128 -ub 128", {}),
    "batch 512": ("-b 512 -ub 512", {}),
    "micro-batch 2048": ("-b 2048 -ub 2048", {}),
    "no flash attention": ("-fa off", {}),
    "threads spin": ("", {"OMP_WAIT_POLICY": "ACTIVE"}),
    "threads sleep": ("", {"OMP_WAIT_POLICY": "PASSIVE"}),
    "threads spin briefly": ("", {"GOMP_SPINCOUNT": "10000"}),
    "n-gram speculation": ("--spec-type ngram-simple", {}),
}
CODE = "\n".join(f"def step_{n}(value):\n    return value * {n} + offset" for n in range(12))


async def prompt_and_stall(target):
    """A long prompt's tokens/s, and the longest that it silences a stream beside it."""
    async with load.session() as http:

        async def stream():
            arrivals = []
            async with load.post(http, target, load.story(0), 40, ignore_eos=True) as response:
                async for _ in response.content.iter_any():
                    arrivals.append(time.perf_counter())
                    begun.set()
            return max(b - a for a, b in pairwise(arrivals))

        begun = asyncio.Event()
        running = asyncio.create_task(stream())
        await begun.wait()
        reply = await load.chat(http, target, load.user(words(0, 1000)), 1)
        return reply.timings["prompt_per_second"], await running


async def copying(target):
    """Tokens/s of a reply that repeats its prompt, as edits do."""
    begun = [{"role": "assistant", "content": CODE[:120]}]
    async with load.session() as http:
        reply = await load.chat(http, target, [*load.user(f"Repeat this:\n{CODE}"), *begun], 96)
    return reply.timings["predicted_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", default=str(os.cpu_count()))
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=SETTINGS)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/profiles"))
    options = parser.parse_args()
    engine, results = assets.binary(), Results()
    base = [engine.path, "-m", assets.gguf(assets.CHAT), "-np", "4", "-c", "8192"]
    plain = os.environ | engine.env | {"OMP_NUM_THREADS": options.threads}
    for _ in range(options.rounds):
        for name in options.only:
            flags, env = SETTINGS[name]
            with rivals.bare([*base, "-t", options.threads, *flags.split()], plain | env) as target:
                rate, stall_s = asyncio.run(prompt_and_stall(target))
                results.add("prompt tokens/s", name, rate)
                results.add("longest stall beside a prompt, s", name, stall_s)
                for clients in (1, 4):
                    rate = asyncio.run(load.tokens_per_second(target, clients, max(2, clients), 64))
                    results.add(f"tokens/s, concurrency {clients}", name, rate)
                results.add("tokens/s while copying", name, asyncio.run(copying(target)))
    results.write(options.out, {"engine": engine.build, "threads": options.threads})


if __name__ == "__main__":
    main()
