import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.errors import ModelError
from serve_app.store import local, staging
from serve_app.store.inventory import list_store
from serve_app.store.model_cache import MANIFEST
from tests.support.gguf_files import model_bytes, projector_bytes, shard_bytes
from tests.support.store import Pins, files_of, path_from, put

SIZE = len(model_bytes())


@pytest.fixture
def mount(tmp_path):
    return put(tmp_path / "mount", {f"{n}.gguf": model_bytes(ord(n)) for n in "abcd"})


@pytest.fixture
def disk(tmp_path):
    return {"dir": str(tmp_path / "local disk"), "max_size": 2 * SIZE}


def staged(disk):
    return sorted(item.source[-6] for item in list_store([disk["dir"]]))


def test_a_staged_model_starts_without_the_mount(world, tmp_path, disk):
    files = shard_bytes("m") | {"mmproj.gguf": projector_bytes()}
    mount = put(tmp_path / "mount", files)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: world.get(mount, staging=disk["dir"]), range(4))
    assert sum(note.startswith("staging") for note in world.notes) == 1
    assert first.staged
    assert all(files_of(other) == files_of(first) for other in others)
    assert {file.name: file.read_bytes() for file in files_of(first)} == files
    assert first.content_id == world.get(mount).content_id
    shutil.rmtree(mount)
    assert files_of(world.get(mount, staging=disk["dir"])) == files_of(first)
    with pytest.raises(ModelError, match="does not exist"):
        world.get(mount, staging=disk["dir"], refresh=True)


def test_a_stalled_mount_does_not_hold_up_a_staged_model(world, mount, disk, monkeypatch):
    first, back = world.get(mount / "a.gguf", staging=disk), threading.Event()
    monkeypatch.setattr(staging, "ORIGIN_TIMEOUT_S", 0.1)
    monkeypatch.setattr(local.disk, "children", _stalling(local.disk.children, mount, back))
    try:
        assert world.get(mount / "a.gguf", staging=disk).weights == first.weights
        assert world.said("gave no answer")
    finally:
        back.set()


def _stalling(function, mount, back):
    return lambda path: back.wait(60) and [] if path == mount else function(path)


def test_a_changed_origin_is_staged_again(world, mount, disk):
    first = world.get(mount / "a.gguf", staging=disk)
    put(mount, {"a.gguf": model_bytes(9)})
    os.utime(mount / "a.gguf", (1, 1))
    assert world.get(mount / "a.gguf", staging=disk).weights.read_bytes() == model_bytes(9)
    assert first.weights.read_bytes() == model_bytes(ord("a"))


def test_the_least_recently_used_goes_first(world, mount, disk):
    for used_at, name in enumerate("ab", 1):
        (model := world.get(mount / f"{name}.gguf", staging=disk)).release()
        manifest = model.weights.with_name(MANIFEST)
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"created": used_at}))
        for path in (manifest, model.weights):
            os.utime(path, (used_at, used_at))
    for name in "ac":
        world.get(mount / f"{name}.gguf", staging=disk).release()
    assert staged(disk) == ["a", "c"]


def test_a_model_in_use_is_never_evicted(world, mount, disk):
    child = world.spawn(mount / "a.gguf", staging=disk)
    assert path_from(child).exists()
    world.get(mount / "b.gguf", staging=disk)
    unstaged = world.get(mount / "c.gguf", staging=disk)
    assert (unstaged.weights, unstaged.staged) == (mount / "c.gguf", False)
    assert world.said("models in use take")
    child.kill()
    child.wait()
    assert world.get(mount / "c.gguf", staging=disk).staged
    assert staged(disk) == ["b", "c"]


def test_a_model_over_the_cap_evicts_nothing(world, mount, disk):
    world.get(mount / "a.gguf", staging=disk).release()
    put(mount, {"z.gguf": model_bytes(tensors=list("abcdefghijklmnop"))})
    assert not world.get(mount / "z.gguf", staging=disk).staged
    assert staged(disk) == ["a"]


def test_a_staging_folder_that_cannot_be_made_costs_only_speed(world, mount):
    model = world.get(mount / "a.gguf", staging=str(mount / "b.gguf/below"))
    assert model.weights == mount / "a.gguf"
    assert world.said("`staging.dir`")


def test_a_hub_model_follows_pull_and_pins_and_needs_no_cache(world, hub, disk):
    def get(**options):
        return world.get("org/repo", staging=disk, **options).weights.read_bytes()

    pins = Pins()
    hub.publish("org/repo", {"m.gguf": model_bytes(1)})
    assert get(pins=pins) == model_bytes(1)
    hub.publish("org/repo", {"m.gguf": model_bytes(2)})
    world.get("org/repo", refresh=True)
    assert get() == model_bytes(2)
    shutil.rmtree(world.cache)
    hub.requests.clear()
    assert (get(), get(pins=pins)) == (model_bytes(2), model_bytes(1))
    assert not hub.requests
