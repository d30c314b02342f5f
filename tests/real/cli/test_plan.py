"""`drover plan` and `drover serve --model`, as far as they go before Ray starts."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli.main import app
from serve_app.cluster.planning.new_model import cpus_with_room
from serve_app.engine.hardware import resources
from serve_app.errors import ConfigError
from tests.support import assets, fake_engine, lavapipe, shapes
from tests.support.cluster import ingress_app, model_app
from tests.support.gguf_files import write_gguf
from tests.support.hub import Hub
from tests.support.sizing import GIB


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(resources, "total_memory", lambda: 16 * GIB)


def plan(*words, code=0):
    done = CliRunner().invoke(app, ["plan", *map(str, words)], catch_exceptions=False)
    assert done.exit_code == code, done.output
    return json.loads(done.stdout)["models"] if "--json" in words else done.output


def config(folder, *apps):
    (file := folder / "c.yaml").write_text(yaml.safe_dump({"applications": [ingress_app(), *apps]}))
    return file


def test_a_source_gets_auto_and_leaves_room_for_another_model(chat_gguf):
    (model,) = plan(chat_gguf, "--json", "--gpus", 0).values()
    assert (model["context"], model["slots"], model["gpus"], model["fits"]) == (8192, 4, 0, True)
    assert model["cpus"] == resources.performance_cores() <= cpus_with_room() - 1
    assert list(model["memory"]) == ["weights", "kv_cache", "compute", "prompt_cache"]
    assert model["memory"]["kv_cache"] == 720 * 2**20


def test_a_config_is_printed_whole_even_if_a_model_does_not_fit(tmp_path, embed_gguf):
    dense = str(shapes.path("dense"))
    file = config(
        tmp_path,
        model_app("large", source=dense, context="128k", slots=1),
        model_app("plain", source=dense, context=None),
        model_app("embed", source=str(embed_gguf), context="auto"),
        model_app("gpu", source=dense, gpus=64),
        model_app("wide", source=dense, cpus=4096),
    )
    large, plain, embed, gpu, wide = plan(file, "--json", code=1).values()
    assert (gpu["fits"], gpu["gpus"], wide["fits"]) == (False, 64, False)
    assert "gpus: 64" in gpu["problem"] and "cpus: 4096" in wide["problem"]
    assert (large["fits"], large["memory"]["kv_cache"]) == (False, 18 * GIB)
    assert "`context: " in large["advice"] and "-ctk q8_0" in large["advice"]
    assert (plain["fits"], plain["context"], plain["advice"]) == (True, 4096, None)
    assert (embed["context"], embed["slots"], embed["memory"]["prompt_cache"]) == (512, 4, 0)


def test_a_lone_file_is_told_which_usual_quantisation_would_fit(tmp_path):
    file = shapes.full_size("Qwen3-30B-A3B", tmp_path)
    (model,) = plan(file, "--json", "--gpus", 0, code=1).values()
    assert "the quantisation Q3_K_M (about 14.1 GiB)" in model["advice"]


def test_a_missing_adapter_is_named(tmp_path, chat_gguf):
    flags = f"--lora-scaled {tmp_path}/gone.gguf:0.5"
    file = config(tmp_path, model_app("chat", source=str(chat_gguf), engine_args=flags))
    assert f"{tmp_path}/gone.gguf" in plan(file, "--json", code=1)["chat"]["problem"]


def test_models_that_fit_only_apart_are_pointed_out(tmp_path, fake_env, monkeypatch):
    monkeypatch.setenv("DROVER_LLAMA_SERVER", fake_env["DROVER_LLAMA_SERVER"])
    apps = [
        model_app(
            n, source=str(write_gguf(tmp_path / f"{n}.gguf")), engine_args="--fake-weights 9000"
        )
        for n in "ab"
    ]
    text = plan(config(tmp_path, *apps))
    assert "a fits: 1,024 tokens in each of 4 slots" in text and "min_replicas need 17.8" in text
    with pytest.raises(ConfigError, match="--gpus goes with a source"):
        plan(tmp_path / "c.yaml", "--gpus", 1)


def test_a_hub_source_is_planned_from_its_header(tmp_path, chat_gguf, monkeypatch):
    with Hub() as hub:
        hub.publish("org/repo", {"m-Q8_0.gguf": chat_gguf})
        for name, value in hub.env(tmp_path).items():
            if name != "DROVER_HOME":
                monkeypatch.setenv(name, value)
        (remote,) = plan("org/repo", "--json").values()
        assert 0 < hub.served < chat_gguf.stat().st_size / 10
    assert [remote] == list(plan(chat_gguf, "--json").values())


def test_a_gpu_is_found_and_used_unless_it_is_turned_off(chat_gguf, monkeypatch):
    assets.gpu_binary()
    for name, value in lavapipe.environment().items():
        monkeypatch.setenv(name, value)
    (found,) = plan(chat_gguf, "--json").values()
    assert (found["gpus"], found["context"], found["placement"]["spilled"]) == (1, 8192, 0)
    assert found["placement"]["gpu"] > found["memory"]["kv_cache"]
    (off,) = plan(chat_gguf, "--json", "--gpus", 0).values()
    assert (off["gpus"], off["placement"]["gpu"]) == (0, 0)


@pytest.mark.parametrize(("gpu_mib", "gpus"), [(4096, 1), (720, 2)])
def test_it_takes_only_as_many_gpus_as_it_needs(tmp_path, monkeypatch, gpu_mib, gpus):
    monkeypatch.setenv("DROVER_LLAMA_SERVER", str(fake_engine.launcher(tmp_path, gpu_mib=gpu_mib)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    (model,) = plan(write_gguf(tmp_path / "m.gguf"), "--json").values()
    assert (model["gpus"], model["placement"]["spilled"]) == (gpus, 0)
