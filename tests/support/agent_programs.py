"""The coding agents that tests/clients runs. Run as a module, it installs them in DROVER_HOME."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from serve_app.config.home import drover_home

# Each package depends only on its own binaries, at the same version, so these pin everything.
PACKAGES = {
    "codex": ("@openai/codex", "0.177.3"),
    "claude": ("@anthropic-ai/claude-code", "2.1.358"),
    "opencode": ("opencode-ai", "1.19.5"),
}


def _folder(name):
    return drover_home() / "test-tools" / f"{name}-{PACKAGES[name][1]}"


def program(name):
    path = _folder(name) / "node_modules/.bin" / name
    assert path.exists(), f"{name} is not installed; run `make test-clients`"
    return path


def obtain(name):
    folder, requirement = _folder(name), "@".join(PACKAGES[name])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name("npm.lock")):
        if not folder.exists():
            print(f"Downloading {requirement}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=folder.parent) as work:
                options = ["--prefix", f"{work}/new", "--no-audit", "--no-fund", "--loglevel=error"]
                subprocess.run(["npm", "install", *options, requirement], check=True)
                Path(work, "new").rename(folder)
    return program(name)


if __name__ == "__main__":
    if not shutil.which("npm"):
        sys.exit("The tests of coding agents need Node.js 18 or later, with npm on PATH.")
    for each in PACKAGES:
        print(obtain(each))
