import shutil
from types import SimpleNamespace

import pytest

from serve_app.engine.multinode.tensor_cache import TensorCache

GIB = 2**30


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """A disk on which each kept tensor takes 1 GiB, out of `disk.size`."""
    monkeypatch.setenv("DROVER_HOME", str(tmp_path))
    disk = SimpleNamespace(
        size=10 * GIB, tensors=lambda: {f.name for f in tmp_path.glob("*/*/*/*")}
    )

    def usage(_):
        return SimpleNamespace(free=disk.size - GIB * len(disk.tensors()))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return disk


def store(cache, name, data=b"1234"):
    (cache.path / "rpc").mkdir(exist_ok=True)
    (cache.path / "rpc" / name).write_bytes(data)


def test_only_tensors_of_a_finished_load_are_kept(disk):
    cache = TensorCache("m", 0)
    store(cache, "whole")
    store(cache, "cut-later")
    cache.confirm()
    store(cache, "cut-later", b"12")
    store(cache, "unfinished")
    cache.release()
    cache = TensorCache("m", 0)
    assert disk.tensors() == {"whole"}
    disk.size = 2 * GIB
    store(cache, "on-a-full-disk")
    cache.confirm()
    cache.release()
    TensorCache("m", 0).release()
    assert "on-a-full-disk" not in disk.tensors()


def test_a_cache_has_one_user_and_gives_way_only_when_unused(disk):
    used, unused = TensorCache("m", 0), TensorCache("m", 0)
    assert used.path != unused.path
    store(used, "used")
    store(unused, "unused")
    unused.release()
    TensorCache("other", 7 * GIB).release()
    assert disk.tensors() == {"used", "unused"}
    TensorCache("other", 8 * GIB).release()
    assert disk.tensors() == {"used"}
    with pytest.raises(OSError, match="no room"):
        TensorCache("other", 9 * GIB)
    used.release()
