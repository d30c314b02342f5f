"""Drover installed outside the checkout, with no network and an empty home."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from serve_app.cli.bundle import bundle
from tests.support import assets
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


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a clone would hold, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("repository")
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


def test_from_a_wheel_with_a_bundle(repository, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=repository)
    drover = install(tmp_path / "env", next(tmp_path.glob("drover-*.whl")))
    bundle(ROOT / "configs/default.yaml", tmp_path / "bundle")
    printed = visit(tmp_path, drover, assets.CHAT, DROVER_BUNDLE=str(tmp_path / "bundle"))
    assert "smollm2-135m-instruct" in printed


def test_from_a_git_url_with_the_other_engine_build(repository, tmp_path, chat_gguf):
    drover = install(tmp_path / "env", f"git+{repository.as_uri()}")
    engine = assets.binary("conda-forge")
    assert engine.build in visit(tmp_path, drover, chat_gguf, DROVER_LLAMA_SERVER=str(engine.path))
