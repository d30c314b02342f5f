"""Tokens per second, in short turns, since a shared machine's speed drifts within a minute."""

import asyncio
import contextlib
import os

import psutil

from benchmarks import load, rivals
from benchmarks.on_drover import deployed, frozen
from tests.support import assets
from tests.support.cluster import model_app

REQUESTS = {1: 3, 4: 4, 16: 16}
"""For each concurrency."""
TURNS = 3


def measure(results, cluster):
    for threads in sorted({1, os.cpu_count()}):
        with contextlib.ExitStack() as stack:
            app = model_app("chat", cpus=threads, context=4096)
            drover = stack.enter_context(deployed(cluster, app))
            others = {"llama-server": stack.enter_context(_bare_twin(cluster, "chat"))}
            if threads == os.cpu_count():
                for server, settings in rivals.OLLAMAS.items():
                    ollama = rivals.ollama(assets.gguf(assets.CHAT), **settings)
                    others[server] = stack.enter_context(ollama)
            for _ in range(TURNS):
                for clients in REQUESTS:
                    _turn(results, cluster, drover, others, threads, clients)


def _turn(results, cluster, drover, others, threads, clients):
    def rate(server, target):
        found = asyncio.run(load.tokens_per_second(target, clients, REQUESTS[clients]))
        results.add(f"tokens/s, {setting}", server, found)
        return found

    setting = f"{threads} engine threads, concurrency {clients}"
    ours = rate("Drover", drover)
    for server, target in others.items():
        if clients == 4 or server == "llama-server":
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
