import io
import os
import stat
import time

import pytest

from serve_app.engine.prompt_cache.kv_files import KvFiles


@pytest.fixture
def files(tmp_path):
    return KvFiles(tmp_path / "kv", max_size=250_000, max_age_s=1000)


def put(files, prefix_tokens, size=100_000, age=0):
    source = files.folder.parent.parent / "source"
    source.write_bytes(b"x" * size)
    with source.open("rb") as file:
        files.write(file, prefix_tokens, 100)
    for path in files.folder.glob(f"{list(prefix_tokens)[-1]}.*"):
        os.utime(path, (time.time() - age,) * 2)


def read(files, key):
    target = files.folder.parent.parent / "target"
    target.write_bytes(b"")
    return files.read(files.find([key]), target) and target.read_bytes()


def entries(files):
    return {path.stem for path in files.folder.glob("*.kv")}


def test_an_entry_is_private_and_found_by_its_long_prefixes(files):
    put(files, {"short": 10, "document": 500, "question": 520})
    assert files.find(["short"]) is None
    assert files.find(["unknown", "document"]).tokens == 500
    assert read(files, "question") == b"x" * 100_000
    assert stat.S_IMODE(files.folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in files.folder.iterdir()} == {0o600}


def test_a_later_turn_replaces_the_earlier_one(files):
    put(files, {"one": 500})
    put(files, {"one": 500, "reply": 550, "two": 570})
    assert entries(files) == {"two"}
    assert files.find(["one"]).entry == "two"


def test_the_least_recently_used_go_first(files):
    put(files, {"a": 500}, age=30)
    put(files, {"b": 500}, age=20)
    assert read(files, "a")
    put(files, {"c": 500})
    put(files, {"huge": 500}, size=300_000)
    assert entries(files) == {"a", "c"}


def test_old_entries_and_abandoned_writes_go(files):
    put(files, {"a": 500}, age=2000)
    (files.folder / "running.part").touch()
    (files.folder / "killed.part").touch()
    os.utime(files.folder / "killed.part", (0, 0))
    assert files.find(["a"]) is None
    files.prune()
    assert [path.name for path in files.folder.iterdir()] == ["running.part"]


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b[:5], lambda b: b[:999] + b"y" + b[1000:]]
)
def test_a_damaged_entry_is_removed(files, damage):
    put(files, {"a": 500})
    entry = files.folder / "a.kv"
    entry.write_bytes(damage(entry.read_bytes()))
    assert read(files, "a") is False
    assert not entry.exists()


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1, "entry": "../kv/a", "tokens": 1}'])
def test_a_damaged_reference_is_a_miss(files, text):
    put(files, {"a": 500})
    (files.folder / "a.ref").write_text(text)
    assert files.find(["a"]) is None


def test_a_failed_write_publishes_nothing(files):
    class Failing(io.FileIO):
        def read(self, size):
            raise OSError("no space")

    with Failing(__file__) as source, pytest.raises(OSError, match="no space"):
        files.write(source, {"a": 500}, 100)
    assert not list(files.folder.iterdir())
