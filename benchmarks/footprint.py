"""What `drover serve` costs beside its engine: the time to a first answer, idle CPU and memory."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil
import yaml

from benchmarks import earlier, load
from serve_app.cluster.launcher.local_node import free_port
from tests.support.cluster import BIN, ROOT, ingress_app, model_app

SETTLE_S, IDLE_S = 20, 20
"""The first includes the start of a spare worker."""


def measure(results, revision, rival):
    ours, others = _one_model(results, "Drover", _served(ROOT)), {}
    if revision:
        with earlier.checked_out(revision) as folder:
            others[revision] = _one_model(results, f"Drover, at {revision}", _served(folder))
    if rival:
        others[rival.name] = _one_model(results, rival.name, rival.served())
    for other, theirs in others.items():
        for name, value in ours.items():
            results.add(f"{name}, over {other}'s", "Drover", value / theirs[name])


def many_models(results, counts=(5, 50, 200), folder=ROOT):
    """One model serves, and the others have no replica."""
    idle = {}
    for count in counts:
        others = [model_app(f"other-{n}", replicas=(0, 1)) for n in range(count - 1)]
        with _served(folder, others) as (launcher, url, _):
            while len(httpx.get(f"{url}/v1/models", trust_env=False).json()["data"]) < count:
                time.sleep(1)
            next(line for line in launcher.stdout if b"is serving" in line)
            idle[count] = sum(_idle(launcher)[0].values())
        results.add("idle CPU, % of a core", f"Drover, {count} models", idle[count])
    for count in counts[1:]:
        name = f"idle CPU with {count} models, over that with {counts[0]}"
        results.add(name, "Drover", idle[count] / idle[counts[0]])


def _one_model(results, server, served):
    with served as (launcher, _, first_answer_s):
        cpu, memory = _idle(launcher)
    for name, share in cpu.most_common():
        print(f"    {name:<44}{share:6.2f}% {memory[name]:6.0f} MB")
    found = {
        "start to first answer, s": first_answer_s,
        "idle CPU, % of a core": cpu.total(),
        "memory beside the engine, MB": memory.total(),
    }
    for name, value in found.items():
        results.add(name, server, value)
    return {name.partition(",")[0]: value for name, value in found.items()}


@contextlib.contextmanager
def _served(source, others=()):
    port = free_port()
    url, apps = f"http://127.0.0.1:{port}", [ingress_app(), model_app("chat", context=4096)]
    config = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [*apps, *others]}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "serve.yaml")).write_text(yaml.safe_dump(config))
        command = [BIN / "drover", "serve", file]
        env = os.environ | {"PYTHONPATH": str(source), "HF_HUB_OFFLINE": "1"}
        began = time.perf_counter()
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with psutil.Popen(command, cwd=folder, env=env, **quiet) as launcher:
            try:
                load.first_answer(launcher, url)
                yield launcher, url, time.perf_counter() - began
            finally:
                launcher.terminate()


def _idle(launcher):
    """Percent of a core, and MB with shared pages divided, by process name."""
    time.sleep(SETTLE_S)
    family = [launcher, *launcher.children(recursive=True)]
    family = [process for process in family if process.name() != "llama-server"]
    before = {process: _cpu_s(process) for process in family}
    time.sleep(IDLE_S)
    cpu, memory = Counter(), Counter()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            name = _name(process)
            memory[name] += process.memory_full_info().pss / 1e6
            cpu[name] += 100 * (_cpu_s(process) - before[process]) / IDLE_S
    return cpu, memory


def _cpu_s(process):
    """From the scheduler's own count, since clock ticks miss most short wake-ups."""
    total = 0
    for thread in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            total += int(thread.read_text().split()[0])
    return total / 1e9


def _name(process):
    words = [Path(word).name for word in process.cmdline() if word and not word.startswith("-")]
    return next((word for word in words if not word.startswith("python")), "python")[:44]
