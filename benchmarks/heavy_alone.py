"""What fair shares cost heavy work that has a server to itself, beside an earlier commit."""

import asyncio
import contextlib
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks import earlier, load, sharing
from benchmarks.conversations import words
from tests.support.api_clients import user
from tests.support.cluster import ROOT

TURNS = 5


def _works(turn):
    """Smaller than the sharing benchmark's, since a shared machine's speed drifts."""

    async def prompt(http, target):
        await load.chat(http, target, user(words(turn, 2500)), 1)

    return {
        "a 2,500-token prompt": ("chat", prompt),
        "batch work": (
            "chat",
            partial(sharing.flood, headers=sharing.BATCH, requests=4, tokens=128),
        ),
        "a flood": ("chat", partial(sharing.flood, tokens=48)),
        "512 embedding inputs": ("embed", partial(sharing.embed, inputs=512)),
    }


def measure(results, revision):
    with earlier.checked_out(revision) as folder, _served(ROOT) as now, _served(folder) as then:
        for turn in range(TURNS):
            for name, (model, work) in _works(turn).items():
                took = {
                    url: asyncio.run(sharing.seconds(work, load.Target(url, model)))
                    for url in ((now, then) if turn % 2 else (then, now))
                }
                results.add(f"{name} alone, over {revision}'s", "Drover", took[now] / took[then])


@contextlib.contextmanager
def _served(source):
    command = [sys.executable, "-P", Path(__file__).with_name("api_process.py")]
    env, pipe = os.environ | {"PYTHONPATH": str(source)}, subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as process:
        yield process.stdout.readline().strip()
