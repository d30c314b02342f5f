import shutil
import socket

import pytest

from serve_app.errors import ConfigError, ModelError
from tests.support.gguf_files import adapter_bytes, model_bytes, projector_bytes, shard_bytes
from tests.support.store import files_of, put, state_of


def test_a_folder_under_the_home_with_spaces(world, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {"m-Q8_0.gguf": model_bytes(), "mmproj-F16.gguf": projector_bytes()}
    folder = put(tmp_path / "my models", files | shard_bytes("Q4_K_M/m-Q4_K_M"))
    before = state_of(tmp_path)

    model = world.get("~/my models")
    assert model.weights == folder / "Q4_K_M/m-Q4_K_M-00001-of-00003.gguf"
    assert model.mmproj == folder / "mmproj-F16.gguf"
    assert len(files_of(model)) == 4
    assert model.size_bytes == sum(file.stat().st_size for file in files_of(model))
    assert world.said("chose Q4_K_M/")
    assert files_of(world.get("~/my models:q8_0", mmproj=False)) == (folder / "m-Q8_0.gguf",)
    assert world.get("~/my models/m-Q8_0.gguf").mmproj == model.mmproj
    assert state_of(tmp_path) == before


def test_another_models_projector_is_left_alone(world, tmp_path):
    files = {"a.gguf": model_bytes(), "b.gguf": model_bytes(), "mmproj-b.gguf": projector_bytes()}
    put(tmp_path, files)
    assert world.get(tmp_path / "a.gguf").mmproj is None
    assert world.said("set `mmproj`")


def test_a_missing_file_names_the_node_and_a_relative_path(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match=f"{tmp_path}/m.gguf .* {socket.gethostname()}.*relative"):
        world.get("m.gguf")
    put(tmp_path, {"m.gguf": model_bytes()})
    assert world.get("m.gguf").weights == tmp_path / "m.gguf"


def test_an_adapter_for_another_architecture_is_refused(world, tmp_path):
    put(tmp_path, {"m.gguf": model_bytes(), "l.gguf": adapter_bytes(arch="qwen3")})
    with pytest.raises(ConfigError, match="is for qwen3"):
        world.get(tmp_path / "m.gguf", lora=str(tmp_path / "l.gguf"))


def test_the_content_id_follows_content_alone(world, tmp_path):
    one_tensor_changed = bytearray(model_bytes())
    one_tensor_changed[-20_000:-12_000] = bytes(8000)
    files = {"m.gguf": model_bytes(), "tuned.gguf": one_tensor_changed, "p.gguf": projector_bytes()}
    put(tmp_path, files | {"l1.gguf": adapter_bytes(1), "l2.gguf": adapter_bytes(2)})

    def of(name="m.gguf", **keys):
        keys = {key: str(tmp_path / value) for key, value in keys.items()}
        return world.get(tmp_path / name, **keys).content_id

    shutil.copy(tmp_path / "m.gguf", tmp_path / "copy")
    assert of() == of("copy") == of(draft="tuned.gguf")
    ids = [of(), of("tuned.gguf"), of(lora="l1.gguf"), of(lora="l2.gguf"), of(mmproj="p.gguf")]
    assert len(set(ids)) == 5
