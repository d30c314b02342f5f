"""The engine's settings beside Ollama's own engine, in alternating turns and without Ray."""

import argparse
import asyncio
import contextlib
import os
from pathlib import Path

from benchmarks import load, rivals
from benchmarks.results import Results
from tests.support import assets

SETTINGS = {
    "defaults": ("", {}),
    "GOMP_SPINCOUNT=3000": ("", {"GOMP_SPINCOUNT": "3000"}),
    "GOMP_SPINCOUNT=10000": ("", {"GOMP_SPINCOUNT": "10000"}),
    "no flash attention": ("-fa off", {}),
    "one KV cache for all slots": ("--kv-unified", {}),
    # On a CPU with AMX, this also keeps the engine from using that.
    "no repacking": ("--no-repack", {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--model", default=assets.CHAT)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out/builds"))
    options = parser.parse_args()
    engine, results, gguf = assets.binary(), Results(), assets.gguf(options.model)
    threads = str(os.cpu_count())
    base = rivals.plain_command(gguf)
    plain = os.environ | engine.env | {"OMP_NUM_THREADS": threads}
    about = {"engine": engine.build, "ollama": rivals.install_ollama(), "model": options.model}
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(rivals.bare([*base, *flags.split()], plain | env))
            for name, (flags, env) in SETTINGS.items()
        }
        parallel = "Ollama, 4 parallel"
        servers[parallel] = stack.enter_context(rivals.ollama(gguf, **rivals.OLLAMAS[parallel]))
        for _ in range(options.turns):
            for clients in (1, 4):
                rates = {
                    name: asyncio.run(load.tokens_per_second(target, clients, max(2, clients)))
                    for name, target in servers.items()
                }
                for name, rate in rates.items():
                    measure = f"tokens/s over the defaults', concurrency {clients}"
                    results.add(measure, name, rate / rates["defaults"])
    results.write(options.out, about)


if __name__ == "__main__":
    main()
