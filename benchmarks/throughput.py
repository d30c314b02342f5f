"""Tokens per second, in short turns, since a shared machine's speed drifts within a minute."""

import asyncio
import contextlib
import itertools
import os
import time
from functools import partial

import psutil

from benchmarks import load, rivals
from benchmarks.on_drover import deployed, frozen, suspended
from tests.support import assets
from tests.support.cluster import model_app

TURNS = 5
CASES = (
    # The model, the engine's threads, tokens in a reply, and the requests for each concurrency.
    ("135M", 1, 64, {1: 3, 4: 4, 16: 16}),
    ("135M", os.cpu_count(), 64, {1: 3, 4: 4, 16: 16}),
    ("1.7B", os.cpu_count(), 32, {1: 2, 4: 4}),
)
_new = itertools.count(1000, 100)
"""The number of each turn's first prompt."""
SOURCES = {"135M": assets.CHAT, "1.7B": assets.LARGER_CHAT}


def measure(results, cluster):
    for size, threads, tokens, requests in CASES:
        gguf = assets.gguf(SOURCES[size])
        with contextlib.ExitStack() as stack:
            app = model_app("chat", source=SOURCES[size], cpus=threads, context=4096)
            drover = stack.enter_context(deployed(cluster, app))
            others = {"llama-server": stack.enter_context(_bare_twin(cluster, "chat"))}
            if threads == os.cpu_count():
                for server, settings in rivals.OLLAMAS.items():
                    others[server] = stack.enter_context(rivals.ollama(gguf, **settings))
            for _ in range(TURNS):
                for clients, count in requests.items():
                    setting = f"{size}, {threads} engine threads, concurrency {clients}"
                    _turn(
                        results,
                        cluster,
                        drover,
                        others,
                        setting,
                        (clients, count, tokens, next(_new)),
                    )


def beside(results, rival):
    """Over bare llama-server, as Drover is. It may be a cluster, so Drover's is not running."""
    command = rivals.plain_command(assets.gguf(assets.CHAT))
    with rival.served() as (launcher, url, _), rivals.bare(command) as bare:
        for clients, count in [(1, 3), (4, 4)] * TURNS:
            setting = f"135M, beside {rival.name}, concurrency {clients}"
            rate = partial(_rate, results, setting, (clients, count, 64, next(_new)))
            time.sleep(1)  # The rival's backlog is not part of its turn.
            theirs = rate(rival.name, load.Target(url, "chat"))
            with suspended(rivals.family(launcher)):
                share = theirs / rate("llama-server", bare)
            results.add(f"tokens/s over llama-server's, {setting}", rival.name, share)


def _rate(results, setting, work, server, target):
    found = asyncio.run(load.tokens_per_second(target, *work))
    results.add(f"tokens/s, {setting}", server, found)
    return found


def _turn(results, cluster, drover, others, setting, work):
    rate = partial(_rate, results, setting, work)
    ours = rate("Drover", drover)
    for server, target in others.items():
        if work[0] == 4 or server == "llama-server":
            with frozen(cluster):
                theirs = rate(server, target)
            results.add(f"Drover's tokens/s over the other's, {setting}", server, ours / theirs)


def _bare_twin(cluster, name):
    """llama-server with the flags, environment and cores of the model's engine."""
    (pid,) = cluster.engines(name).values()
    engine = psutil.Process(pid)
    flags = engine.cmdline()[engine.cmdline().index("--model") :]
    for private in ("--host", "--slot-save-path"):
        del flags[flags.index(private) : flags.index(private) + 2]
    taskset = ["taskset", "--cpu-list", ",".join(map(str, engine.cpu_affinity()))]
    return rivals.bare([*taskset, assets.binary().path, *flags], engine.environ())
