"""Short requests beside heavy work, on the API over one real engine with every core. No Ray."""

import argparse
import asyncio
import contextlib
import os
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks import load
from benchmarks.conversations import words
from benchmarks.results import Results
from tests.support import assets
from tests.support.api_clients import user
from tests.support.cluster import KEY
from tests.support.local_api import EngineBackend, serving
from tests.support.sizing import planned

OTHER = {"authorization": "Bearer other"}
BATCH = {"x-drover-priority": "batch"}
SERVER = "Drover"
PROBES = 3
PROFILES = {SERVER: {}, "Drover, low_latency": {"profile": "low_latency"}}


@contextlib.contextmanager
def served(source, **args):
    """A new engine each time, so that no run finds another's prompts in the cache."""
    plan = planned(assets.binary(), assets.gguf(source), cpus=os.cpu_count(), **args)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(EngineBackend(None)) as backend,
    ):
        keys = Path(folder, "keys.yaml")
        keys.write_text(f"keys: [{{name: heavy, key: {KEY}}}, {{name: other, key: other}}]")
        backend.start(replace(plan, threads=os.cpu_count()))
        with serving(backend, api_keys_file=str(keys)) as api:
            yield load.Target(api.url, plan.name)


async def long_prompt(http, target, tokens=5000):
    await load.chat(http, target, user(words(0, tokens)), 1)


async def flood(_, target, headers=None, requests=12, tokens=256):
    async with load.session() as http:
        http.headers.update(headers or {})
        stories = (load.story(n) for n in range(requests))
        await asyncio.gather(
            *(load.chat(http, target, s, tokens, ignore_eos=True) for s in stories)
        )


async def batch(http, target):
    await flood(http, target, BATCH, requests=4, tokens=768)


async def embed(http, target, inputs=4096):
    body = {"model": target.model, "input": [words(n, 32) for n in range(inputs)]}
    async with http.post(f"{target.url}/v1/embeddings", json=body) as response:
        assert len((await response.json(content_type=None))["data"]) == inputs


async def short_chat(http, target):
    await load.chat(http, target, user(f"Say hello to number {time.monotonic_ns() % 1000}."), 8)


async def short_chat_by_another_key(_, target):
    async with load.session() as http:
        http.headers.update(OTHER)
        await short_chat(http, target)


async def one_input(http, target):
    await embed(http, target, 1)


CHAT_MODEL = {"source": assets.CHAT, "context": 8192}
CASES = {
    "prompt": ("a 5,000-token prompt", CHAT_MODEL, long_prompt, short_chat),
    "batch": ("batch work in every slot", CHAT_MODEL, batch, short_chat),
    "flood": ("another key's flood", CHAT_MODEL, flood, short_chat_by_another_key),
    "embed": ("4,096 embedding inputs", {"source": assets.EMBED}, embed, one_input),
}


async def seconds(work, target):
    async with load.session() as http:
        began = time.perf_counter()
        await work(http, target)
        return time.perf_counter() - began


async def longest_short_request_s(target, heavy, short, heavy_s):
    """From sending to the last token, for requests that are spread over the heavy work."""
    running, times = asyncio.create_task(seconds(heavy, target)), []
    while len(times) < PROBES and not (await asyncio.wait([running], timeout=heavy_s / 5))[0]:
        times.append(await seconds(short, target))
    await running
    return max(times)


async def longest_gap_s(target, tokens):
    """Of a stream, while a long prompt is read. Also the time which that takes."""
    async with load.session() as http:
        async with load.post(http, target, load.story(0), 4000, ignore_eos=True) as response:
            arrivals, reading = [], None
            async for _ in response.content.iter_any():
                arrivals.append(time.perf_counter())
                reading = reading or asyncio.create_task(long_prompt(http, target, tokens))
                if reading.done():
                    break
        await reading
    return max(b - a for a, b in pairwise(arrivals)), arrivals[-1] - arrivals[0]


def measure(results, cases=(*CASES, "gaps")):
    for case in cases:
        if case == "gaps":
            _gaps(results)
            continue
        name, model, heavy, short = CASES[case]
        with served(**model) as target:
            alone_s = asyncio.run(seconds(heavy, target))
        with served(**model) as target:
            short_s = asyncio.run(longest_short_request_s(target, heavy, short, alone_s))
        results.add(f"{name} alone, s", SERVER, alone_s)
        results.add(f"a short request beside {name}, s", SERVER, short_s)
        results.add(f"a short request over {name} beside it", SERVER, short_s / alone_s, most=0.15)


def _gaps(results):
    """Short gaps come from reading in pieces, so this also measures what that costs."""
    for server, settings in PROFILES.items():
        with served(**CHAT_MODEL, **settings) as target:
            gap_s, beside_s = asyncio.run(longest_gap_s(target, 2500))
        with served(**CHAT_MODEL, **settings) as target:
            alone_s = asyncio.run(seconds(partial(long_prompt, tokens=2500), target))
        results.add("a stream's longest gap beside a 2,500-token prompt, s", server, gap_s)
        results.add("that prompt alone, s", server, alone_s)
        results.add(
            "that prompt beside the stream, over its time alone", server, beside_s / alone_s
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=(*CASES, "gaps"), default=(*CASES, "gaps"))
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/sharing"))
    options, results = parser.parse_args(), Results()
    for _ in range(options.rounds):
        measure(results, options.only)
    results.write(options.out, {"engine": assets.binary().build, "threads": os.cpu_count()})
    raise SystemExit("\n".join(results.missed()) or 0)


if __name__ == "__main__":
    main()
