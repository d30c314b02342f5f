"""Real processes claim the cores of a made-up machine, so the host's own size plays no part."""

import fcntl
import json
import os
import subprocess
import sys

import pytest

from serve_app.engine.hardware import pinning, resources
from serve_app.engine.hardware.pinning import claim_cpus
from serve_app.engine.hardware.resources import Core

CLAIMANT = """
import json, os, pathlib, subprocess, sys
from serve_app.engine.hardware import pinning, resources
resources.topology = lambda: [resources.Core(n, (n, n + 4)) for n in range(4)]
resources.cpu_quota = lambda: None
os.umask(0o077)
sys.stdin.readline()
grant = pinning.claim_cpus(int(sys.argv[2]), 8, pathlib.Path(sys.argv[1]))
if sys.argv[3] == "exec":
    subprocess.Popen(["cat"], close_fds=False)
if sys.argv[3] != "fork" or os.fork() == 0:
    print(json.dumps(grant.cores), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "topology", lambda: [Core(n, (n, n + 4)) for n in range(4)])
    monkeypatch.setattr(resources, "cpu_quota", lambda: None)
    return tmp_path / "claims"


@pytest.fixture
def claimants(folder):
    processes = []

    def start(count, cpus, child="none"):
        argv = [sys.executable, "-c", CLAIMANT, folder, str(cpus), child]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        new = [subprocess.Popen(argv, bufsize=0, **pipes) for _ in range(count)]
        processes.extend(new)
        for process in new:
            process.stdin.write(b"\n")
        return [(process, json.loads(process.stdout.readline())) for process in new]

    yield start
    for process in processes:
        process.communicate()


def test_racing_processes_get_whole_disjoint_cores_until_none_is_free(claimants):
    grants = [cores for _, cores in claimants(5, cpus=2)]
    assert sorted(filter(None, grants)) == [[0, 4], [1, 5], [2, 6], [3, 7]]


@pytest.mark.parametrize("child", ["exec", "fork"])
def test_a_killed_process_frees_its_cores_though_its_child_lives(folder, claimants, child):
    [(process, cores)] = claimants(1, cpus=8, child=child)
    assert cores == list(range(8))
    assert claim_cpus(2, 8, folder).cores is None
    process.kill()
    process.wait()
    grant = claim_cpus(8, 8, folder)
    grant.release()
    assert grant.cores == tuple(range(8))


def test_releasing_twice_frees_nobody_elses_cores(folder):
    first = claim_cpus(4, 8, folder, several=True)
    first.release()
    second = claim_cpus(4, 8, folder, several=True)
    first.release()
    third = claim_cpus(4, 8, folder, several=True)
    second.release()
    third.release()
    assert (first.cores, second.cores, third.cores) == ((0, 1, 4, 5), (0, 1, 4, 5), (2, 3, 6, 7))


def test_other_users_can_claim_whatever_the_first_ones_umask(folder, claimants):
    claimants(1, cpus=2)
    assert folder.stat().st_mode & 0o7777 == 0o1777
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o444}


def test_an_unusable_folder_costs_only_the_pinning(folder):
    folder.write_text("a file")
    grant = claim_cpus(2, 8, folder)
    assert (grant.threads, grant.cores) == (2, None)
    assert str(folder) in grant.reason


def test_a_stalled_claimant_holds_up_no_start(folder, monkeypatch):
    monkeypatch.setattr(pinning, "_CLAIM_TIMEOUT_S", 0.02)
    folder.mkdir()
    with (folder / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        assert "stalled" in claim_cpus(2, 8, folder).reason


def test_the_real_affinity_mask_limits_the_threads(tmp_path):
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(mask)})
    try:
        grant = claim_cpus(2, 2, tmp_path)
    finally:
        os.sched_setaffinity(0, mask)
    assert (grant.threads, grant.cores) == (1, None)
