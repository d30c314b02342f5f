"""A private cluster that loses a vital process, or has no room to start."""

import os
import re

import httpx
import psutil
import pytest

from tests.support.cluster import alive
from tests.support.launchers import launched
from tests.support.small_disk import temp_disk

__all__ = ["temp_disk"]

CAUSES = {
    "raylet": "Ray's raylet was ended by signal 9",
    "gcs_server": "Ray's gcs_server was ended by signal 9",
    "ray::RuntimeEnvAgent": "Ray's raylet (exited|was ended)",
    "ray::DashboardAgent": "Ray's raylet (exited|was ended)",
    "serve_app.cluster.ray_compat.node": "its first process was killed",
}


def named(process, name):
    words = process.cmdline()[:4]
    return name in (*map(os.path.basename, words[:1]), *words)


# One of them listens where Serve's HAProxy could not reach it.
@pytest.mark.parametrize(("victim", "last"), list(zip(CAUSES, "11112", strict=True)))
def test_the_launcher_exits_with_the_cause_and_leaves_nothing(tmp_path, chat_gguf, victim, last):
    with launched(tmp_path, f"127.0.0.{last}") as (launcher, ready):
        next(line for line in launcher.stdout if "curl" in line)
        assert httpx.get(ready, trust_env=False).status_code == 200
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert "llama-server" in [process.name() for process in family]
        next(process for process in family if named(process, victim)).kill()
        assert launcher.wait(120) == 1
        said = " ".join(launcher.stdout.read().split())
    assert re.search(f"error: the cluster has ended: {CAUSES[victim]}", said), said
    assert [process for process in family if alive(process.pid)] == []
    with pytest.raises(httpx.ConnectError):
        httpx.get(ready, trust_env=False)


def test_a_full_temporary_disk_is_named_before_ray_starts(tmp_path, temp_disk):
    temp_disk.fill(leaving=2**21)
    with launched(tmp_path) as (launcher, _):
        said = " ".join(launcher.stdout.read().split())
        assert launcher.wait() == 1
    assert temp_disk.named in said and "Traceback" not in said
