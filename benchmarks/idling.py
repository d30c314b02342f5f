"""The first request to a model that is not loaded."""

import asyncio
import contextlib
import os
import time

from benchmarks import load, rivals
from benchmarks.conversations import LongConversation
from benchmarks.on_drover import deployed, frozen
from tests.support import assets, shapes
from tests.support.cluster import model_app
from tests.support.waiting import until

TURNS = 5
PAUSE_S = 6
"""Between one model's reply and the request for another."""
WHOLE = {"cpus": os.cpu_count(), "context": 4096, "replicas": (0, 1)}
LAZY = WHOLE | {"sleep_after_s": 1, "scaling": {"downscale_to_zero_delay_s": 4}}


def measure(results, cluster, seed):
    _beside_ollama(results, cluster)
    _auto_context(results, cluster)
    _switches(results, cluster)
    _saved_conversation(results, cluster, seed)


def _beside_ollama(results, cluster):
    """Each slot's KV cache must be cleared, so both sides run with one slot and with four."""
    with contextlib.ExitStack() as stack:
        ollamas = {
            server: stack.enter_context(rivals.ollama(assets.gguf(assets.CHAT), **settings))
            for server, settings in rivals.OLLAMAS.items()
        }
        for server, slots, tiers in (
            ("Drover", 4, ("from zero", "asleep")),
            ("Drover, 1 slot", 1, ("asleep",)),
        ):
            with deployed(cluster, model_app("lazy", slots=slots, **LAZY)) as target:
                for _ in range(TURNS):
                    asyncio.run(load.first_token_s(target))
                    for tier in tiers:
                        _reach(cluster, "lazy", tier)
                        _time(results, f"{server}, {tier}", target)
                    with frozen(cluster):
                        _reload(results, ollamas)


def _auto_context(results, cluster):
    half = LAZY | {"cpus": os.cpu_count() / 2, "replicas": (1, 1), "scaling": None}
    # The second has hardly any weights, so its wake is all KV cache.
    for trained, source in (("8k", assets.CHAT), ("256k", str(shapes.path("dense")))):
        plain = half | {"source": source}
        with (
            deployed(cluster, model_app("fixed", **plain)) as fixed,
            deployed(cluster, model_app("auto", **plain | {"context": "auto"})) as auto,
        ):
            for _ in range(TURNS):
                waits = []
                for target in (auto, fixed):
                    _reach(cluster, "auto", "asleep")
                    _reach(cluster, "fixed", "asleep")
                    waits.append(asyncio.run(load.first_token_s(target)))
                name = f"waking with `context: auto`, over 4,096 tokens, trained for {trained}"
                results.add(name, "Drover", waits[0] / waits[1])


def _reload(results, ollamas):
    for server, target in ollamas.items():
        asyncio.run(load.first_token_s(target))
        rivals.unload(target)
        _time(results, f"{server}, unloaded", target)
        rivals.unload(target)


def _switches(results, cluster):
    with (
        deployed(cluster, model_app("day", **WHOLE)) as day,
        deployed(cluster, model_app("night", **WHOLE)) as night,
    ):
        asyncio.run(load.first_token_s(day))
        for target in (night, day, night):
            time.sleep(PAUSE_S)
            _time(results, "Drover, taking another model's place", target)


def _saved_conversation(results, cluster, seed):
    store = cluster.folder / f"caches-{seed}"
    with deployed(cluster, model_app("saved", kv_store=str(store), **LAZY)) as target:
        conversation, name = LongConversation(target, seed), "2,000-token prompt, s"
        results.add(name, "computed", asyncio.run(conversation.prompt_s()))
        for tier in ("asleep", "from zero"):
            _reach(cluster, "saved", tier)
            results.add(name, f"Drover, {tier}", asyncio.run(conversation.prompt_s()))


def _reach(cluster, name, tier):
    if tier == "asleep":
        cluster.wait(name, lambda view: view.model.state == "asleep")
    else:
        cluster.wait(name, lambda view: not view.replicas)
        until(lambda: cluster.listed()[name]["state"] == "idle")


def _time(results, server, target):
    results.add("first token from cold, s", server, asyncio.run(load.first_token_s(target)))
