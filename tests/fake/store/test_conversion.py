import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from serve_app.errors import ConfigError, EngineError, ModelError
from serve_app.store.convert import preflight
from serve_app.store.inventory import list_store
from tests.support import checkpoints
from tests.support.store import contents, put, state_of
from tests.support.waiting import until

REPO = "org/Tiny"


def files_of(checkpoint, folder):
    folder.mkdir()
    checkpoint.save(folder)
    return contents(folder)


@pytest.fixture
def files(hub, tmp_path):
    files = files_of(checkpoints.llama(), tmp_path / "checkpoint")
    hub.publish(REPO, files | {"onnx/model.onnx": b"x", "pytorch_model.bin": b"x"})
    return files


def test_no_tag_gives_f16_and_says_so(world, hub, files):
    assert world.get(REPO).weights.name == "Tiny-F16.gguf"
    assert world.said("using F16")
    assert +hub.downloads == {f"{REPO}/{name}": 1 for name in files}
    hub.requests.clear()
    assert world.get(f"{REPO}:q4_k_m").weights.name == "Tiny-Q4_K_M.gguf"
    assert (world.quantized, hub.requests) == (["Q4_K_M"], [])
    assert len(list(world.home.rglob("*.gguf"))) == 2


def test_concurrent_replicas_share_one_conversion(world, hub, files):
    hub.flowing.clear()
    with ThreadPoolExecutor(4) as pool:
        models = [pool.submit(world.get, f"{REPO}:Q8_0") for _ in range(4)]
        until(lambda: sum("waiting for the conversion" in n for n in world.notes) == 3, 30)
        hub.flowing.set()
    assert len({model.result().weights for model in models}) == 1
    assert world.quantized == ["Q8_0"]
    assert set(hub.downloads.values()) == {1}


def test_a_conversion_outlives_its_sources_and_its_converter(world, hub, files, monkeypatch):
    first = world.get(REPO).weights
    shutil.rmtree(world.cache)
    hub.requests.clear()
    before = state_of(world.home)
    assert world.get(REPO).weights == first
    assert state_of(world.home) == before

    monkeypatch.setattr(preflight, "CONVERTER_VERSION", preflight.CONVERTER_VERSION + 1)
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    assert world.get(REPO).weights == first
    assert world.said("earlier release's conversion")
    assert not hub.requests
    monkeypatch.delenv("DROVER_OFFLINE")
    assert world.get(REPO).weights != first


def test_only_pull_converts_a_new_commit(world, hub, files):
    first = world.get(REPO).weights
    assert world.get(REPO, refresh=True).weights == first
    hub.publish(REPO, files | {"README.md": b"new"})
    assert world.get(REPO).weights == first
    second = world.get(REPO, refresh=True).weights
    assert world.get(REPO).weights == second != first
    assert hub.downloads[f"{REPO}/model.safetensors"] == 1


def test_a_whole_repository_in_the_cache_converts_with_no_call(world, hub, files):
    put(world.cache / "models--org--tiny/snapshots" / ("a" * 40), files | {".gitattributes": b""})
    assert world.get(REPO).header.task == "generate"
    assert not hub.requests


def test_a_partial_snapshot_is_completed_first(world, hub, tmp_path):
    files = files_of(checkpoints.bert(), tmp_path / "checkpoint")
    commit = hub.publish(REPO, files)
    del files["modules.json"]
    put(world.cache / "models--org--Tiny/snapshots" / commit, files)
    assert world.get(REPO).header.task == "embed"
    assert +hub.downloads == {f"{REPO}/modules.json": 1}


def test_refusals_come_before_the_weights_are_downloaded(world, hub, files):
    with pytest.raises(ConfigError, match=r"cannot convert it to Q9.*Q8_0"):
        world.get(f"{REPO}:Q9")
    hub.publish(REPO, files | {"config.json": b'{"model_type": "gpt2"}'})
    with pytest.raises(ConfigError, match="convert_hf_to_gguf"):
        world.get(REPO)
    assert not hub.downloads[f"{REPO}/model.safetensors"]


def test_a_failed_or_damaged_conversion_is_made_again(world, files):
    def crash(source, target, kind):
        raise EngineError("killed")

    def cut(source, target, kind):
        target.write_bytes(source.read_bytes()[:-99])

    for quantize, error in ((crash, EngineError), (cut, ModelError)):
        with pytest.raises(error):
            world.get(f"{REPO}:Q8_0", quantize=quantize)
        assert not list(world.home.rglob("*.gguf"))
    model = world.get(f"{REPO}:Q8_0")
    model.release()
    model.weights.unlink()
    assert world.get(f"{REPO}:Q8_0").weights.exists()
    assert len(list_store()) == 1


def test_a_local_folder_converts_again_only_when_it_changes(world, files, tmp_path):
    folder = tmp_path / "checkpoint"
    first = world.get(f"{folder}:Q8_0").weights
    assert world.get(f"{folder}:Q8_0").weights == first
    assert contents(folder) == files
    put(folder, {"config.json": files["config.json"] + b"\n"})
    assert world.get(f"{folder}:Q8_0").weights != first
