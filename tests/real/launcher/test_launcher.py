"""`drover serve` on a cluster of its own, where every packet is recorded."""

import json
import os
import subprocess
import sys

import pytest

from serve_app.config.home import drover_home
from serve_app.store.hub_cache import cache_root
from tests.support.cluster import ROOT
from tests.support.netwatch import UNSHARE
from tests.support.network import PYTEST

SCENARIO = [*PYTEST, "-x"]


def watched(folder, *command):
    """Runs with an empty home and none of the settings that would keep Ray or the Hub quiet."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "HF_", "XDG_"))}
    env |= {
        "HOME": str(folder),
        "DROVER_HOME": str(drover_home()),
        "HF_HUB_CACHE": str(cache_root()),
    }
    record = folder / "record.json"
    watcher = [*UNSHARE, sys.executable, "-m", "tests.support.netwatch", record]
    done = subprocess.run([*watcher, *command], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    return json.loads(record.read_text())


def test_the_recorder_sees_attempts_that_fail(tmp_path):
    attempts = (
        "import socket\n"
        "socket.socket().connect_ex(('127.0.0.2', 8080))\n"
        "socket.socket().connect_ex(('127.0.0.1', 8080))\n"
        "socket.socket(type=socket.SOCK_DGRAM).sendto(b'?', ('127.0.0.1', 53))\n"
    )
    assert watched(tmp_path, sys.executable, "-c", attempts) == ["127.0.0.1:53", "127.0.0.2:8080"]


@pytest.mark.timeout(400)
def test_a_first_run_works_and_contacts_nothing(tmp_path, chat_gguf):
    assert watched(tmp_path, *SCENARIO, "tests/real/launcher/first_run.py") == []


@pytest.mark.timeout(500)
def test_a_first_day_works_and_contacts_nothing(tmp_path):
    assert watched(tmp_path, *SCENARIO, "tests/real/launcher/first_day.py") == []
