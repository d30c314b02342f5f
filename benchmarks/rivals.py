"""The servers that Drover is measured against."""

import asyncio
import contextlib
import os
import shlex
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import rattler

from benchmarks.load import Target, first_answer
from serve_app.cluster.launcher.local_node import free_port
from serve_app.config.home import drover_home
from tests.support import assets
from tests.support.waiting import until

OLLAMA = drover_home() / "benchmarks" / "ollama"
OLLAMAS = {"Ollama": {}, "Ollama, 4 parallel": {"OLLAMA_NUM_PARALLEL": "4"}}


def family(process):
    return [process, *process.children(recursive=True)]


def _answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 200


@contextlib.contextmanager
def _server(command, env, health):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(command, env=env, **quiet)
    try:
        until(lambda: _answers(health))
        yield
    finally:
        members = family(process)
        for member in members:
            member.kill()
        psutil.wait_procs(members, timeout=2)


def plain_command(gguf):
    """Four slots of 4,096 tokens, a thread for each core, and otherwise the engine's defaults."""
    return [assets.binary().path, "-m", gguf, "-np", "4", "-c", "16384", "-t", str(os.cpu_count())]


@contextlib.contextmanager
def bare(command, env=None, model="any"):
    """llama-server on a TCP port."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with _server([*command, "--host", "127.0.0.1", "--port", str(port)], env, f"{url}/health"):
        yield Target(url, model)


@dataclass(frozen=True)
class Installed:
    """A server of the user's choice. Its command must stay in the foreground."""

    name: str
    command: str
    prefix: str
    env: dict

    @contextlib.contextmanager
    def served(self):
        """Its process, its URL, and the seconds to its first answer."""
        port = free_port()
        given = [str(port), assets.gguf(assets.CHAT), assets.binary().path]
        url, began = f"http://127.0.0.1:{port}{self.prefix}", time.perf_counter()
        command = [*shlex.split(self.command), *given]
        launcher = psutil.Popen(command, env=self.env, stdout=subprocess.DEVNULL)
        try:
            first_answer(launcher, url)
            yield launcher, url, time.perf_counter() - began
        finally:
            if launcher.poll() is None:
                members = family(launcher)
                launcher.terminate()
                for straggler in psutil.wait_procs(members, timeout=30)[1]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        straggler.kill()


def install_ollama():
    async def install():
        system = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], ["ollama * cpu*"], virtual_packages=system)
        await rattler.install(records, OLLAMA, show_progress=False)

    if not (OLLAMA / "bin/ollama").exists():
        asyncio.run(install())
    return next(OLLAMA.glob("conda-meta/ollama-*.json")).stem


@contextlib.contextmanager
def ollama(gguf, **settings):
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {"HOME": home, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"} | settings
        program, modelfile = OLLAMA / "bin/ollama", Path(home, "Modelfile")
        modelfile.write_text(f'FROM "{gguf}"\n')
        with _server([program, "serve"], env, f"http://{address}/api/version"):
            create = [program, "create", "bench", "-f", modelfile]
            subprocess.run(create, env=env, check=True, capture_output=True)
            yield Target(f"http://{address}", "bench")


def unload(target):
    """Makes Ollama drop the model from memory, as it does after five idle minutes."""
    with httpx.Client(base_url=target.url, trust_env=False) as http:
        http.post("/api/generate", json={"model": target.model, "keep_alive": 0}).raise_for_status()
        until(lambda: not http.get("/api/ps").json()["models"])
