"""A bundle of the real engine and model, moved, read-only, with an empty home and no network."""

import json
import os
import subprocess
import sys
from pathlib import Path

from serve_app.cli.bundle import bundle
from tests.support.netwatch import UNSHARE

ROOT = Path(__file__).parents[3]
CONFIG = ROOT / "configs/default.yaml"
# The namespace's root could write whatever the modes say, so the mount itself is read-only.
MOUNT = (
    'mount --bind "$0" "$DROVER_BUNDLE" && mount -o remount,ro,bind "$DROVER_BUNDLE" && exec "$@"'
)
NODE = """
import asyncio, json, os, sys
from pathlib import Path
from serve_app.cli.bundle import require_bundled
from serve_app.config.file import load
from serve_app.engine.install.find import find_engine
from serve_app.store.prepare import prepare
from tests.support.engines import ask, chat, content, make_plan, running

async def main():
    assert not os.access(os.environ["DROVER_BUNDLE"], os.W_OK)
    file = load(Path(sys.argv[1]))
    require_bundled(file)
    engine, model = find_engine(), prepare(file.models["smollm2"], quantize=None, refresh=True)
    async with running(make_plan(engine, model.weights, slots=1)) as supervisor:
        reply = await ask(supervisor, chat("What is the capital of France?", max_tokens=10))
    print(json.dumps([str(engine.path), str(model.weights), content(reply)]))

asyncio.run(main())
"""


def test_a_bundle_serves_from_anywhere_with_nothing_else(tmp_path, chat_gguf):
    exported, mount, home = tmp_path / "exported", tmp_path / "some mount", tmp_path / "home"
    bundle(CONFIG, exported)
    copied = exported.rename(tmp_path / "copied")
    mount.mkdir()
    home.mkdir()
    record = tmp_path / "record.json"
    watcher = [sys.executable, "-m", "tests.support.netwatch", record]
    done = subprocess.run(
        [
            *UNSHARE,
            "--mount",
            "sh",
            "-c",
            MOUNT,
            copied,
            *watcher,
            sys.executable,
            "-c",
            NODE,
            CONFIG,
        ],
        cwd=ROOT,
        env={"PATH": os.environ["PATH"], "HOME": str(home), "DROVER_BUNDLE": str(mount)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    server, weights, answer = json.loads(done.stdout)
    assert Path(server).is_relative_to(mount) and Path(weights).is_relative_to(mount)
    assert "Paris" in answer
    assert json.loads(record.read_text()) == []
    assert all(p.resolve().is_relative_to(copied) for p in copied.rglob("*") if p.is_symlink())
