"""Several processes, hosts and users on one cache."""

import os
import shutil
import stat
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from serve_app.errors import ModelError
from serve_app.store import lease as leases
from serve_app.store.inventory import list_store, prune_store
from serve_app.store.lease import lease
from tests.support.gguf_files import model_bytes
from tests.support.store import path_from, put
from tests.support.waiting import until

REPO, DATA = "org/repo", model_bytes()
OTHER_HOST = "import socket; socket.gethostname = lambda: 'far-away'"


@pytest.fixture
def stalled_hub(hub):
    hub.publish(REPO, {"m.gguf": DATA})
    hub.flowing.clear()
    return hub


@pytest.fixture
def shared(world, monkeypatch):
    """A folder that every user may write to, holding the caches."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        (folder := Path(name)).chmod(0o777)
        monkeypatch.setenv("HF_HUB_CACHE", name)
        monkeypatch.setenv("DROVER_HOME", name)
        yield folder


@contextmanager
def unprivileged():
    """Root ignores permissions, so it becomes another user. Anyone else stays who they are."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_four_replicas_on_an_empty_cache_download_once(world, stalled_hub):
    children = [world.spawn(REPO, OTHER_HOST if n % 2 else "") for n in range(4)]
    notes = sorted(child.stdout.readline().split()[1] for child in children)
    assert notes == ["downloading", "waiting", "waiting", "waiting"]
    assert not list(world.cache.rglob("snapshots/*/*"))
    stalled_hub.flowing.set()
    (path,) = {path_from(child) for child in children}
    assert path.read_bytes() == DATA
    assert stalled_hub.downloads.total() == 1


def test_a_killed_download_neither_blocks_nor_poisons(world, stalled_hub):
    child = world.spawn(REPO)
    assert stalled_hub.stalled.wait(30)
    assert list_store() == prune_store() == []
    child.kill()
    until(lambda: [item.kind for item in list_store()] == ["leftover"], timeout_s=30)
    stalled_hub.flowing.set()
    assert world.get(REPO).weights.read_bytes() == DATA
    assert not world.said("waiting")
    assert not list(world.cache.rglob("*.lease"))


def test_a_dead_holder_on_another_host_as_another_user(world, stalled_hub, shared):
    child = world.spawn(REPO, f"{OTHER_HOST}; import os; os.umask(0o077)")
    assert stalled_hub.stalled.wait(30)
    child.kill()
    child.wait()
    stalled_hub.flowing.set()
    stalled_hub.publish("org/warm-up", {"m.gguf": DATA})
    world.get("org/warm-up")  # imports all that a download needs, while this user still can
    with unprivileged(), ThreadPoolExecutor() as pool:
        model = pool.submit(world.get, REPO)
        until(lambda: world.said("on far-away") or model.done(), 30)
        assert not model.done(), model.result()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(leases, "STALE_AFTER_S", 0.1)
            assert model.result(30).weights.read_bytes() == DATA


def test_what_one_user_stores_another_can_use(world, hub, shared):
    hub.publish(REPO, {"m.gguf": DATA})
    umask = os.umask(0o077)
    try:
        models = [world.get(REPO), world.get(f"{hub.url}/{REPO}/resolve/main/m.gguf")]
    finally:
        os.umask(umask)
    assert all(model.weights.stat().st_mode & stat.S_IROTH for model in models)
    folders = [path for path in shared.rglob("*") if path.is_dir()]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o777}


def test_a_read_only_cache_serves_hits_and_explains_misses(world, hub, shared):
    hub.publish(REPO, {"m-Q8_0.gguf": DATA, "m-Q4_0.gguf": model_bytes(1)})
    sources = [f"{REPO}:Q8_0", f"{hub.url}/{REPO}/resolve/main/m-Q8_0.gguf"]
    paths = [world.get(source).weights for source in sources]
    for path in (shared, *shared.rglob("*")):
        path.chmod(0o555)
    with unprivileged():
        assert [world.get(source).weights for source in sources] == paths
        with pytest.raises(ModelError, match=f"cannot write to {shared}.*HF_HUB_CACHE"):
            world.get(f"{REPO}:Q4_0")


@pytest.mark.parametrize("barred", ["models", "models/m.gguf"])
def test_a_file_without_permission_names_what_bars_the_way(world, shared, barred):
    put(shared, {"models/m.gguf": DATA})
    (shared / barred).chmod(0)
    with unprivileged(), pytest.raises(ModelError, match=f"no permission.*{barred} belongs to"):
        world.get(shared / "models/m.gguf")


def test_a_slow_holder_keeps_its_lease_whatever_this_nodes_clock_says(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT_S", 0.02)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3600)
    with lease(tmp_path, "key", print) as scratch:
        owner = scratch.with_name("owner.json")
        for path in (scratch.parent, owner):
            os.utime(path, (0, 0))
        until(lambda: owner.stat().st_mtime > 0, 30)
        assert not leases.is_abandoned(scratch.parent)


def test_a_holder_that_wakes_after_its_lease_passed_leaves_the_successor_alone(tmp_path):
    sleeper = lease(tmp_path, "key", print)
    shutil.rmtree(sleeper.__enter__().parent)
    with lease(tmp_path, "key", print) as scratch:
        sleeper.__exit__(None, None, None)
        assert scratch.is_dir()


def test_contenders_for_a_stale_lease_take_turns(tmp_path):
    (stale := tmp_path / "key.000000.lease").mkdir()
    os.utime(stale, (0, 0))
    start, inside = threading.Barrier(4), threading.Lock()

    def contend(_):
        start.wait()
        with lease(tmp_path, "key", lambda host: None) as scratch:
            assert inside.acquire(blocking=False)
            put(scratch, {"part": DATA})
            inside.release()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(contend, range(4)))
    assert not list(tmp_path.iterdir())
