"""The config of a server that was given none, and the CPUs that a new model gets."""

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from serve_app.cli.server_record import announced
from serve_app.cluster.planning.new_model import Server, share_of_cpus
from serve_app.config.anchoring import with_absolute_paths
from serve_app.config.file import from_apps, ingress_app, model_app
from serve_app.config.model import ModelConfig
from serve_app.config.remembered import (
    editing,
    recall,
    remember_given,
    remembered_path,
    with_own_state,
)
from serve_app.errors import ConfigError
from tests.support.commands import drover


def given(name):
    return model_app(name, {"source": f"org/{name}", "aliases": [], "autoscaling": {}})


def start_with(name):
    file = recall(given(name))
    remember_given(file.apps)
    return file


def test_added_models_stay_and_each_given_one_replaces_the_last(state_home):
    with editing() as apps:
        apps.append(model_app("added", {"source": "org/added"}))
    start_with("first")
    file = start_with("second")
    assert list(file.models) == list(recall().models) == ["added", "second"]
    assert file.models["second"].autoscaling["initial_replicas"] == 1
    assert "initial_replicas" not in recall().models["second"].autoscaling
    (ingress,) = recall().ingresses.values()
    assert (ingress.state_dir, ingress.default_model) == (str(state_home), "second")

    assert "stopped" in drover("list").out
    assert "the models are: added, second" in drover("rm", "third", status=2).err
    drover("rm", "org/second")
    printed = yaml.safe_load(drover("list", "--yaml").out)
    ingress, model = ServeDeploySchema.model_validate(printed).applications
    assert (model.name, ingress.args) == ("added", {"state_dir": str(state_home)})


def test_a_key_that_is_made_with_no_server_guards_the_next(state_home):
    drover("keys", "create", "ann")
    assert recall().ingresses["ingress"].api_keys_file == str(state_home / "keys.yaml")
    (applied,) = with_own_state([ingress_app({"state_dir": "/mine"})], state_home)
    assert applied["args"] == {"state_dir": "/mine", "api_keys_file": str(state_home / "keys.yaml")}


@pytest.mark.parametrize(("source", "name"), [("org/same", "same"), ("org/same:Q8_0", "same-2")])
def test_a_given_model_never_takes_an_added_ones_place(source, name):
    with editing() as apps:
        apps.append(model_app("same", {"source": source, "slots": 7}))
    assert start_with("same").ingresses["ingress"].default_model == name
    models = start_with("other").models
    assert (list(models), models["same"].slots) == (["same", "other"], 7)


def test_paths_mean_what_they_meant_where_the_config_was_applied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").touch()
    args = {
        "source": "m.gguf",
        "draft": "org/draft",
        "lora": ["./m.gguf"],
        "kv_store": {"dir": "kv"},
    }
    file = with_absolute_paths(from_apps("c", "::1", 80, {"m": args}, {"api_keys_file": "k.yaml"}))
    model, ingress = file.models["m"], file.ingresses["ingress"]
    paths = model.source, *model.lora, model.kv_store.dir, ingress.api_keys_file
    assert paths == tuple(f"{tmp_path}/{name}" for name in ("m.gguf", "m.gguf", "kv", "k.yaml"))
    assert model.draft == "org/draft"


@pytest.mark.parametrize(
    ("text", "cause"),
    [("x-drover: {version: 2}\napplications: []", "a later release"), ("[]", "is damaged")],
)
def test_a_file_that_it_cannot_use_is_left_alone(state_home, text, cause):
    state_home.mkdir()
    remembered_path().write_text(text)
    assert cause in drover("rm", "m", status=2).err
    assert remembered_path().read_text() == text


def test_with_no_server_each_command_says_so():
    for command in ("list", "usage"):
        assert "no Drover server is running" in drover(command, status=1).err
    assert "Nothing to stop" in drover("stop").err


def test_status_says_starting_before_ray_has_started():
    with announced() as note:
        note.update(models=("chat",), doing="Downloading chat.gguf")
        printed = drover("status").out
    assert "starting" in printed and "Downloading chat.gguf" in printed


def beside(cpus, *models):
    configs = {
        f"m{n}": ModelConfig(source="a/b", cpus=share, autoscaling={"min_replicas": least})
        for n, (share, least) in enumerate(models)
    }
    return Server(configs, cpus)


@pytest.mark.parametrize(
    ("task", "server", "share"),
    [
        ("generate", beside(9), 8),
        ("generate", beside(9, (8, 0)), 8),
        ("generate", beside(8, (4, 1)), 4),
        ("generate", beside(8, (7, 1)), 1),
        ("embed", beside(9, (8, 0)), 1),
        ("embed", beside(16, (8, 0)), 8),
    ],
)
def test_a_new_model_takes_turns_or_gets_what_is_left(task, server, share):
    assert share_of_cpus(task, 8, server) == share


def test_a_model_that_could_never_start_is_refused():
    with pytest.raises(ConfigError, match="min_replicas hold all 8 CPUs"):
        share_of_cpus("generate", 8, beside(8, (8, 1)))
