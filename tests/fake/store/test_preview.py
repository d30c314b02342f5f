import json
import shutil

import pytest

from serve_app.config.model import ModelConfig
from serve_app.errors import DroverError, ModelError
from serve_app.store import header_only
from serve_app.store.preview import other_quants
from tests.support import checkpoints
from tests.support.gguf_files import adapter_bytes, model_bytes, projector_bytes, shard_bytes
from tests.support.store import contents, files_of, put, state_of

REPO, FILE, MIB = "org/repo", "m-Q8_0.gguf", 2**20
SMALL = model_bytes()


@pytest.fixture(scope="module")
def large():
    """A header of 3 MiB in a file of 99."""
    return model_bytes(keys={"tokens": ["x" * 1016] * 3072}) + bytes(96 * MIB)


@pytest.fixture
def checkpoint(tmp_path):
    (folder := tmp_path / "tiny").mkdir()
    checkpoints.llama().save(folder)
    return folder


def outline(model):
    """All but the files' places and their tensor data."""
    files = [file for found in model.found.values() for file in found.shards + found.projector]
    headers = [(f.path.name, f.size, f.path.read_bytes()[: f.data_start]) for f in files]
    return model.header, model.size_bytes, [path.name for path in files_of(model)], headers


def others(source, **keys):
    return other_quants(ModelConfig(source=str(source), **keys))


@pytest.mark.parametrize("by_url", [False, True])
def test_a_large_file_costs_about_its_header(world, hub, large, by_url):
    hub.publish(REPO, {FILE: large})
    source = f"{hub.url}/{REPO}/resolve/main/{FILE}" if by_url else REPO
    model = world.preview(source)
    assert 3 * MIB < hub.served < 5 * MIB
    assert model.size_bytes == len(large)
    assert model.weights.stat().st_blocks * 512 < 4 * MIB
    assert not world.cache.exists() and not world.home.exists()
    real = world.get(source)
    assert real.weights.read_bytes() == large
    assert outline(model) == outline(real)


@pytest.mark.parametrize("by_url", [False, True])
def test_a_server_that_ignores_ranges_is_cut_short(world, hub, large, by_url):
    hub.publish(REPO, {FILE: large})
    hub.ranges = False
    hub.flowing.clear()  # The second half never comes.
    model = world.preview(f"{hub.url}/{REPO}/resolve/main/{FILE}" if by_url else REPO)
    assert not hub.stalled.is_set()
    (file,) = model.content
    assert model.weights.read_bytes() == large[: file.data_start].ljust(len(large), b"\0")


def test_every_part_is_the_one_that_prepare_takes(world, hub, tmp_path):
    files = shard_bytes("Q4_K_M/m-Q4_K_M") | {FILE: SMALL, "lora-F16.gguf": adapter_bytes()}
    hub.publish(REPO, files | {f"mmproj-{q}.gguf": projector_bytes() for q in ("F16", "F32")})
    hub.publish("org/small", {"mmproj-F16.gguf": projector_bytes(), FILE: model_bytes(arch="x")})
    keys = {"draft": "org/small", "lora": REPO, "staging": {"dir": str(tmp_path / "stage")}}
    model = world.preview(REPO, **keys)
    assert len(files_of(model)) == 6
    assert not (tmp_path / "stage").exists()
    assert outline(model) == outline(world.get(REPO, **keys))


def test_what_is_here_is_used_with_no_request(world, hub, tmp_path, checkpoint):
    hub.publish(REPO, {FILE: SMALL})
    hub.publish("org/tiny", contents(checkpoint))
    url = f"{hub.url}/{REPO}/resolve/main/{FILE}"
    sources = [REPO, "org/tiny", url, put(tmp_path / "local", {FILE: SMALL})]
    real = [world.get(source).weights for source in sources]
    hub.requests.clear()
    before = state_of(world.cache), state_of(world.home)
    assert [world.preview(source).weights for source in sources] == real
    assert world.preview("org/tiny:Q8_0").weights.name == "tiny-Q8_0.gguf"
    assert not hub.requests
    assert (state_of(world.cache), state_of(world.home)) == before


def test_a_staged_copy_stands_in_for_a_lost_origin(world, tmp_path):
    origin, staging = put(tmp_path / "local", {FILE: SMALL}), {"dir": str(tmp_path / "stage")}
    staged = world.get(origin, staging=staging).weights
    shutil.rmtree(origin)
    assert world.preview(origin, staging=staging).weights == staged


def test_only_missing_and_damaged_files_are_read_at_the_cached_commit(world, hub):
    files = shard_bytes("m")
    hub.publish(REPO, files | {"mmproj.gguf": projector_bytes()})
    world.get(REPO, mmproj=False).content[1].path.write_bytes(b"GGUF")
    hub.publish(REPO, {FILE: SMALL})
    hub.downloads.clear()
    model = world.preview(REPO)
    assert +hub.downloads == {f"{REPO}/{name}": 1 for name in (list(files)[1], "mmproj.gguf")}
    assert outline(model) == outline(world.get(REPO))


def test_the_token_stays_on_the_hub_and_broken_replies_are_retried(world, hub, monkeypatch):
    hub.publish(REPO, {FILE: SMALL})
    hub.gated[REPO], hub.cuts = "hf_secret", 2
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert world.preview(REPO).size_bytes == len(SMALL)
    assert (hub.cuts, hub.cdn_tokens) == (0, set())


@pytest.mark.parametrize(
    ("source", "offline"),
    [("org/none", "0"), (f"{REPO}:Q2_K", "0"), ("org/gated", "0"), ("org/tiny:Q9", "0")]
    + [(source, "1") for source in (REPO, "org/tiny", "http://127.0.0.1/m.gguf")],
)
def test_errors_are_those_of_prepare(world, hub, checkpoint, monkeypatch, source, offline):
    for repo in (REPO, "org/gated"):
        hub.publish(repo, {FILE: SMALL})
    hub.publish("org/tiny", contents(checkpoint))
    hub.gated["org/gated"] = "hf_secret"
    monkeypatch.setenv("DROVER_OFFLINE", offline)
    with pytest.raises(DroverError) as previewed:
        world.preview(source)
    with pytest.raises(previewed.type) as prepared:
        world.get(source)
    assert str(previewed.value) == str(prepared.value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Sign in", "is a web page"),
        (SMALL[:100], "is cut off or damaged inside its header"),
        (SMALL[:-100], "is cut off: it has"),
        (b"GGUF" + bytes(99), "is not a usable GGUF file"),
        (model_bytes(keys={"long": "x" * 9000}), "is damaged: its header does not end"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_its_cause(world, hub, monkeypatch, data, cause):
    monkeypatch.setattr(header_only, "_LONGEST_HEADER", 8192)
    hub.publish(REPO, {FILE: data})
    with pytest.raises(ModelError, match=f"^{FILE} {cause}"):
        world.preview(REPO)


@pytest.mark.parametrize("tag", ["", ":BF16", ":F32"])
def test_a_checkpoint_gets_the_converters_header_without_its_weights(world, hub, checkpoint, tag):
    hub.publish(REPO, contents(checkpoint))
    sources = (f"{REPO}{tag}", f"{checkpoint}{tag}")
    models = [world.preview(source) for source in sources]
    assert not hub.downloads[f"{REPO}/model.safetensors"]
    assert not world.cache.exists() and not world.home.exists()
    assert list(map(outline, models)) == [outline(world.get(source)) for source in sources]


def test_a_model_larger_than_the_disk_can_be_previewed(world, checkpoint):
    config = json.loads((checkpoint / "config.json").read_text())
    config |= {"hidden_size": 2**14, "intermediate_size": 2**17, "num_hidden_layers": 128}
    (checkpoint / "config.json").write_text(json.dumps(config))
    model = world.preview(checkpoint)
    assert model.size_bytes > 2**40
    assert model.weights.stat().st_blocks * 512 < MIB


def test_other_quants_are_the_same_models_other_files(world, hub, tmp_path):
    split = shard_bytes("BF16/m-BF16")
    unrelated = ("mmproj-m-F16", "m-lora-F32", "mtp-m-Q5_0", "other-Q6_K", "old/m-Q5_1")
    files = split | {FILE: SMALL, "m-UD-Q2_K_XL.gguf": b"22", "m-Q4_0.gguf": b"4444"}
    files |= {f"{name}.gguf": b"x" for name in (*unrelated, "m-Q4_1-00001-of-00002")}
    hub.publish(REPO, files)
    folder = put(tmp_path / "local", files)
    expected = [("BF16", sum(map(len, split.values()))), ("Q4_0", 4), ("Q2_K_XL", 2)]
    assert others(f"{REPO}:q8_0") == expected
    assert len(hub.requests) == 1
    assert others(f"{REPO}/{FILE}") == others(f"{folder}:Q8_0") == expected
    assert others(folder / FILE) == expected[1:]


def test_other_quants_of_a_checkpoint_are_the_usual_conversions(world, hub, checkpoint):
    hub.publish(REPO, contents(checkpoint))
    sizes = others(f"{REPO}:q4_k")
    assert len(hub.requests) == 2
    assert sizes == others(f"{checkpoint}:Q4_K_M")
    assert [tag for tag, _ in sizes] == ["Q8_0", "Q6_K", "Q5_K_M", "Q3_K_M", "Q2_K"]
    (file,) = world.preview(f"{REPO}:Q2_K").content
    assert sizes[-1][1] == file.size - file.data_start


def test_other_quants_are_empty_when_unknown(world, hub, tmp_path, monkeypatch):
    hub.publish(REPO, {FILE: SMALL, "m-Q4_0.gguf": SMALL})
    hub.publish("org/gpt", {"config.json": b'{"model_type": "gpt2"}'})
    for source in ("org/none", "org/gpt", f"{hub.url}/{FILE}", tmp_path / "none" / FILE):
        assert others(source) == []
    hub.requests.clear()
    monkeypatch.setenv("DROVER_OFFLINE", "1")
    assert (others(REPO), hub.requests) == ([], [])
