"""The same benchmarks on an earlier commit, for a comparison within one run."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


@contextlib.contextmanager
def checked_out(revision):
    """A folder with that commit's files. They run on today's Python packages."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", revision])
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        # Bytecode is there after any install, and halves the time that a worker takes to start.
        subprocess.run(
            [sys.executable, "-m", "compileall", "-q", "serve_app"], cwd=folder, check=True
        )
        yield folder


def measure(results, revision, parts):
    """Adds one round of that commit's own benchmarks."""
    with checked_out(revision) as folder:
        command = [sys.executable, "-m", "benchmarks", "--rounds", "1", "--out", "out"]
        env = os.environ | {"PYTHONPATH": folder}
        subprocess.run(
            [*command, "--parts", *parts],
            cwd=folder,
            env=env,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        measures = json.loads(Path(folder, "out/results.json").read_text())["measures"]
    for name, servers in measures.items():
        for server, found in servers.items():
            for value in found["samples"]:
                results.add(name, f"{server}, at {revision}", value)
