import json
import os

from serve_app.store.inventory import list_store, prune_store, remove_item
from serve_app.store.model_cache import MANIFEST
from tests.support import checkpoints
from tests.support.gguf_files import model_bytes
from tests.support.store import contents, put


def download(world, hub):
    hub.publish("org/repo", {"m.gguf": model_bytes()})
    return world.get(f"{hub.url}/org/repo/resolve/main/m.gguf")


def test_prune_takes_only_what_is_drovers_and_idle(world, hub, tmp_path):
    local = put(tmp_path / "local", {"mine/notes.txt": b"keep"})
    (folder := tmp_path / "checkpoint").mkdir()
    checkpoints.llama().save(folder)
    busy = download(world, hub)
    world.get(folder).release()
    world.get("org/repo", staging=str(local)).release()
    repo = put(world.cache / "models--org--repo", {"blobs/theirs.incomplete": b"keep"})
    cached = contents(world.cache)
    dead = put(repo / "drover/work/key.000000.lease", {"part": b"12345"})
    os.utime(dead, (0, 0))

    items = list_store([local])
    kinds = [("converted", False), ("downloaded", True), ("staged", False), ("leftover", False)]
    assert [(item.kind, item.in_use) for item in items] == kinds
    assert [item.size_bytes for item in items[1:]] == [busy.size_bytes, busy.size_bytes, 5]
    assert len(prune_store([local], dry_run=True)) == 3
    assert [item.kind for item in prune_store([local], unused_for_s=3600)] == ["leftover"]
    assert [item.kind for item in prune_store([local])] == ["converted", "staged"]
    assert busy.weights.exists()
    assert (contents(world.cache), contents(local)) == (cached, {"mine/notes.txt": b"keep"})
    busy.release()
    assert len(prune_store()) == 1
    assert not contents(world.home)


def test_a_model_taken_by_its_path_after_the_listing_stays(world, hub):
    (model := download(world, hub)).release()
    (item,) = list_store()
    world.get(model.weights)
    assert not remove_item(item)
    assert model.weights.exists()


def test_a_later_releases_entries_are_left_alone(world, hub):
    (model := download(world, hub)).release()
    manifest = model.weights.with_name(MANIFEST)
    record = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({**record, "format": record["format"] + 1}))
    assert prune_store() == []
    assert download(world, hub).weights != model.weights
    assert model.weights.exists()
