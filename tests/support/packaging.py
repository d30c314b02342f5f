"""Installing Drover outside the checkout, and running it with no network and an empty home."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.cluster import ROOT
from tests.support.netwatch import UNSHARE

# Runs inside the namespace: serve, ask the printed question and the status, and stop.
VISIT = """
import subprocess, sys
drover, source = sys.argv[1:]
with subprocess.Popen([drover, "serve", "--model", source], stdout=subprocess.PIPE, text=True) as p:
    try:
        curl = next(line for line in p.stdout if "curl" in line)
        subprocess.run(curl.strip() + " -sS --fail", shell=True, check=True)
        subprocess.run("curl -sS --fail -o /dev/null 127.0.0.1:8000/ui", shell=True, check=True)
        subprocess.run([drover, "status"], check=True)
    finally:
        p.terminate()
sys.exit(p.returncode)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def repository(folder):
    """What a clone would hold, uncommitted changes included."""
    folder.mkdir()
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "serve_app", folder / "serve_app", ignore=lambda *_: ["__pycache__"])
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*git, *words)
    return folder


def install(folder, what):
    """A new environment that borrows this one's libraries, but not its editable Drover."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    packages = next(folder.glob("lib/python*/site-packages"))
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    pip = [python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    run(*pip, "--ignore-installed", what, cwd=folder)
    found = run(python, "-c", "import serve_app; print(serve_app.__file__)", cwd=folder)
    assert Path(found.strip()).is_relative_to(packages)
    return folder / "bin/drover"


def visit(folder, drover, source, **settings):
    """Returns what was printed, once it is known that nothing outside was contacted."""
    home, record = folder / "home", folder / "record.json"
    home.mkdir()
    env = {"HOME": str(home), "PATH": os.environ["PATH"], "COLUMNS": "200"} | settings
    watcher = [*UNSHARE, sys.executable, ROOT / "tests/support/netwatch.py", record]
    printed = run(*watcher, sys.executable, "-c", VISIT, drover, source, cwd=home, env=env)
    assert json.loads(record.read_text()) == []
    assert '"role":"assistant"' in printed and "ready" in printed
    return printed
