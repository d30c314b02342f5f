"""The examples in the docs: fenced blocks under `<!-- example: NAME -->`."""

import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    text = (DOCS / page).read_text()
    return dict(re.findall(r"(?ms)^<!-- example: (\S+) -->\n```\w+\n(.*?)^```$", text))


def run_shell(script, folder, env):
    """Runs it as a user would with the virtual environment active. Returns what it printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=env | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
