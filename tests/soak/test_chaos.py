"""Mixed requests on the real engine while everything under them is broken in turn."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import assets
from tests.support.api_clients import CHAT, TEXT, Streamed, events_in, user
from tests.support.cluster import Cluster, alive, ingress_app, model_app
from tests.support.waiting import until

REQUESTS, CLIENTS, DEADLINE_S = 500, 6, 900
# The model goes on counting, so a repeated or lost token shows in the text.
COUNTING = "1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25"
NEXT = "".join(f" {n}" for n in range(26, 99))


def ask(clients, dice):
    """Makes one request of a random kind, checks its reply, and returns the kind."""
    kind = dice.choice(
        ["text stream", "text stream", "chat stream", "text", "chat", "embedding", "hang-up"]
    )
    tokens = dice.randint(4, 30)
    limits = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    story = user(f"Tell story number {dice.randrange(5)}.")
    if kind == "embedding":
        reply = clients.post("/v1/embeddings", model="embed", input="a sentence")
        assert len(reply.json()["data"][0]["embedding"]) == 384
    elif kind == "hang-up":
        with clients.open(CHAT, messages=story, **limits | {"max_tokens": 500}) as response:
            next(events_in(response.iter_lines()))
    elif kind == "text":
        assert clients.whole(TEXT, prompt=COUNTING, **limits).choices[0].text == NEXT[:tokens]
    elif kind == "chat":
        assert clients.whole(CHAT, messages=story, **limits).usage.completion_tokens == tokens
    else:
        asked = {"prompt": COUNTING} if kind == "text stream" else {"messages": story}
        path = TEXT if kind == "text stream" else CHAT
        stream = Streamed.of(
            clients.events(path, stream_options={"include_usage": True}, **asked, **limits)
        )
        assert (stream.usage["completion_tokens"], stream.finish()) == (tokens, "length")
        assert kind == "chat stream" or stream.text() == NEXT[:tokens]
    return kind


class Chaos:
    def __init__(self, cluster):
        self.cluster, self.dice, self.engines = cluster, random.Random(0), set()
        self.nodes = [cluster.add_node("worker", num_cpus=4).wait() for _ in range(2)]
        self.context = 1024

    def app(self):
        return model_app(
            "chat", on="worker", replicas=(2, 2), stall_timeout_s=4, context=self.context
        )

    def settle(self):
        def healthy():
            pids = list(self.cluster.engines("chat").values())
            self.engines.update(pids)
            view = self.cluster.view("chat")
            current = all(
                r.report and r.report.state == "ready" and not r.outdated for r in view.replicas
            )
            return view.listed and current and len(pids) == 2 and all(map(alive, pids)) and pids

        return until(healthy, 240, lambda: self.cluster.view("chat"))

    def hit(self, strike):
        pid = self.dice.choice(self.settle())
        strike(pid)
        until(lambda: not alive(pid))

    def kill_engine(self):
        self.hit(lambda pid: os.kill(pid, signal.SIGKILL))

    def freeze_engine(self):
        self.hit(lambda pid: os.kill(pid, signal.SIGSTOP))

    def kill_replica(self):
        self.hit(lambda pid: psutil.Process(pid).parent().kill())

    def kill_node(self):
        used = {replica.node for replica in self.cluster.view("chat").running}
        doomed = next(node for node in self.nodes if node.id in used)
        self.nodes.remove(doomed)
        doomed.stop()
        self.nodes.append(self.cluster.add_node("worker", num_cpus=4).wait())

    def update_config(self):
        self.context += 256
        self.cluster.put(self.app())
        until(lambda: self.cluster.listed()["chat"]["context_length"] == self.context, 240)


@pytest.mark.timeout(DEADLINE_S + 300)
def test_no_request_is_lost(tmp_path):
    with Cluster(tmp_path, haproxy=True, num_cpus=8, labels={"role": "head"}) as cluster:
        chaos = Chaos(cluster)
        embed = model_app("embed", on="head", source=assets.EMBED, context=512)
        cluster.start(ingress_app(), chaos.app(), embed)
        cluster.ready("embed")
        cluster.ready("chat", 2)
        (ingress,) = cluster.details()["applications"]["ingress"]["deployments"]["Ingress"][
            "replicas"
        ]
        memory = psutil.Process(ingress["pid"]).memory_info
        done, served, failures, faults = threading.Event(), Counter(), [], Counter()

        def client(seed):
            clients, dice = cluster.clients("chat"), random.Random(seed)
            while not done.wait(0.2):
                try:
                    served[ask(clients, dice)] += 1
                except Exception as error:
                    failures.append(repr(error))

        began = time.monotonic()
        with ThreadPoolExecutor(CLIENTS) as pool:
            pool.map(client, range(CLIENTS))
            try:
                until(lambda: served.total() + len(failures) >= 50)
                memory_before = memory().rss
                kinds = (
                    chaos.kill_engine,
                    chaos.freeze_engine,
                    chaos.kill_replica,
                    chaos.kill_node,
                )
                while not faults or served.total() < REQUESTS:
                    for fault in (*kinds, chaos.update_config, chaos.kill_engine):
                        assert time.monotonic() - began < DEADLINE_S
                        fault()
                        chaos.settle()
                        faults[fault.__name__] += 1
                        print(f"{fault.__name__}: {served.total()} served, {len(failures)} failed")
            finally:
                done.set()

        def idle():
            reports = [r.report for name in ("chat", "embed") for r in cluster.view(name).running]
            return not any(c.busy or c.queued for c in reports) and not cluster.in_flight("chat")

        until(idle)
        growth_mb = (memory().rss - memory_before) / 1e6
        leftovers = [pid for pid in chaos.engines - set(chaos.settle()) if alive(pid)]
        moved = len(cluster.logged('"failovers":')) - len(cluster.logged('"failovers":0'))
        print(f"{served.total()} requests in {time.monotonic() - began:.0f} s: {dict(served)}")
        print(f"faults: {dict(faults)}; requests that failed over: {moved}")
        print(f"failed or damaged: {len(failures)}; leftover engines: {len(leftovers)}")
        print(f"ingress memory: {memory_before / 1e6:.0f} MB, then {growth_mb:+.1f} MB")
        assert failures == [] and leftovers == []
        assert moved > 0 and growth_mb < 15
    assert not any(map(alive, chaos.engines))
