"""Models in a folder that is laid out as Ollama 0.24 writes it."""

import hashlib
import json
import shutil

import pytest

from serve_app.cli.one_model import one_model
from serve_app.errors import ConfigError, ModelError
from tests.support.gguf_files import adapter_bytes, model_bytes, projector_bytes
from tests.support.store import put, state_of

CHAT = model_bytes(keys={"tokenizer.chat_template": "<|im_start|>{{ messages }}"})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama models"))
    return tmp_path / "ollama models"


def create(folder, name="registry.ollama.ai/library/m/latest", config=b"{}", **layers):
    def blob(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        put(folder, {f"blobs/sha256-{digest}": data})
        kind = f"application/vnd.ollama.image.{kind}"
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)}

    manifest = {
        "config": blob("config", config),
        "layers": [blob(*each) for each in layers.items()],
    }
    put(folder, {f"manifests/{name}": json.dumps(manifest).encode()})


def test_a_models_files_are_used_where_they_are(world, folder):
    create(folder, model=CHAT, projector=projector_bytes(), adapter=adapter_bytes())
    before = state_of(folder)
    model = world.get("ollama://m")
    assert {path.parent for path in (model.weights, model.mmproj, *model.loras)} == {
        folder / "blobs"
    }
    assert (model.weights.read_bytes(), len(model.loras), model.notes) == (CHAT, 1, ())
    assert state_of(folder) == before
    assert not list(world.home.rglob("*.gguf"))


def test_a_staged_copy_starts_without_ollama(world, folder, tmp_path):
    create(folder, model=CHAT, adapter=adapter_bytes())
    first = world.get("ollama://m", staging=str(tmp_path / "disk"))
    shutil.rmtree(folder)
    second = world.get("ollama://m", staging=str(tmp_path / "disk"))
    assert (second.weights, second.loras, len(second.loras)) == (first.weights, first.loras, 1)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("registry.ollama.ai/library/qwen3/8b", "Qwen3:8B"),
        ("registry.ollama.ai/team/m/latest", "team/m"),
        ("hf.co/Org/Repo-GGUF/Q4_K_M", "hf.co/Org/Repo-GGUF:Q4_K_M"),
    ],
)
def test_names_are_those_that_ollama_lists(world, folder, path, name):
    create(folder, path, model=CHAT)
    assert world.get(f"ollama://{name}").weights.read_bytes() == CHAT
    (config,) = one_model(f"ollama://{name}", 0).models.values()
    assert name in config.aliases


def test_settings_that_are_not_applied_are_named(world, folder):
    parameters = json.dumps({"temperature": 0.3, "num_ctx": 8192, "stop": ["<|im_end|>", "END"]})
    create(folder, model=CHAT, system=b"Be a pirate.", params=parameters.encode())
    system, keys, stops = world.get("ollama://m").notes
    assert "SYSTEM" in system and stops.endswith('["END"]')
    assert "`engine_args: --temp 0.3` and `context: 8192`" in keys
    assert len(world.get("ollama://m", engine_args="--temp 1", context=512).notes) == 2


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            {"model": model_bytes(), "template": b"<|start_header_id|>{{ .Role }}"},
            "probably llama3",
        ),
        ({"model": model_bytes(arch="gptoss")}, "layout that only Ollama runs"),
        ({"model": model_bytes(tensors=["v.blk.0.attn_q.weight"])}, "holds vision"),
        ({"tensor": b"x"}, "separate tensors"),
        ({"config": b'{"remote_host": "https://models.test"}'}, "is a cloud model"),
    ],
    ids=range(5),
)
def test_a_model_that_would_answer_wrongly_is_refused(world, folder, layers, message):
    create(folder, **layers)
    with pytest.raises(ConfigError, match=message):
        world.get("ollama://m")


def test_what_is_missing_or_damaged_is_named(world, folder):
    with pytest.raises(ModelError, match=r"no Ollama models in .*set OLLAMA_MODELS"):
        world.get("ollama://m")
    create(folder, model=CHAT)
    with pytest.raises(ModelError, match="where Ollama has m:latest"):
        world.get("ollama://m:8b")
    with pytest.raises(ConfigError, match="not an Ollama model's name"):
        world.get("ollama://../m")
    world.get("ollama://m").weights.write_bytes(CHAT[:100])
    with pytest.raises(ModelError, match=r"has 100 of .* run `ollama rm m:latest`"):
        world.get("ollama://m")
