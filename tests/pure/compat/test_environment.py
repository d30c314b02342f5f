"""From a worker's variables to a config."""

import os
import shlex
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from serve_app.cli import from_env
from serve_app.compat.environment import machine
from serve_app.compat.environment.machine import RUNPOD_CACHE, Machine
from serve_app.compat.environment.setup import from_environment
from serve_app.config.file import load
from serve_app.config.model import ModelConfig
from serve_app.engine.options.arguments import value_of
from serve_app.errors import ConfigError
from serve_app.store.hub_cache import cache_root
from tests.support.compat import drover, environment

BOX = Machine(cpus=8, cores=4, memory=16 * 2**30, container=True, has_data=True)
ARGS = "LLAMA_SERVER_CMD_ARGS"
SPACE = {"MODEL_NAME": "org/Tiny-GGUF"}
CACHED = {"LLAMA_CACHED_MODEL": "Org/Tiny", "LLAMA_CACHED_GGUF_PATH": "q4/tiny.gguf"}


def config_of(env, box=BOX):
    (config,) = from_environment(env, box).file.models.values()
    return config


def env_vars(env, box=BOX):
    return from_environment(env, box).file.apps[1].get("runtime_env", {}).get("env_vars", {})


def test_a_worker_serves_its_one_model_under_any_name():
    file = from_environment({ARGS: "-hf org/Tiny-GGUF:Q6_K --ctx-size 4096"}, BOX).file
    config, ingress = file.models["tiny"], file.ingresses["ingress"]
    assert (config.source, config.total_context, config.slots) == ("org/Tiny-GGUF:Q6_K", 4096, 4)
    assert (config.engine_args, config.cpus, config.mmproj) == (("--kv-unified",), 4, None)
    assert (ingress.default_model, ingress.any_model_name) == ("tiny", True)
    assert (file.host, file.port) == ("0.0.0.0", 8000)
    assert from_environment(SPACE, replace(BOX, container=False)).file.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("-m m.gguf", {"source": str(Path("m.gguf").absolute()), "mmproj": False}),
        ("-hfr a/b:Q4_0 -hff x/y.gguf -m z.gguf", {"source": "a/b/x/y.gguf"}),
        ("-hf a/b --no-mmproj -a x,y", {"mmproj": False, "aliases": ("x", "y", "a/b")}),
        (
            "-m /m --mmproj /p -md /d --lora /a,/b",
            {"mmproj": "/p", "draft": "/d", "lora": ("/a", "/b")},
        ),
        ("-m /m --ctx_size=8k -np 2 -c 512", {"total_context": 512, "slots": 2, "engine_args": ()}),
        ("-m /m -cram 0 --embedding", {"prompt_cache": 0, "task": "embed", "total_context": 0}),
        ("-m /m -cram -1 --sleep-idle-seconds 9", {"prompt_cache": 2**32, "sleep_after_s": 9}),
        ("-m /m --chat-template chatml --host 0.0.0.0", {"chat_template": "chatml"}),
        ("-m /m -np 1 -t 64", {"cpus": 8, "engine_args": ("--threads", "64")}),
        ("-m /m -np 1 --draft-max 8", {"engine_args": ("--spec-draft-n-max", "8")}),
        (' "-m /m \\\n -np 3"\r\n', {"source": "/m", "slots": 3}),
        ("'-m' '/my models/m.gguf'", {"source": "/my models/m.gguf"}),
    ],
)
def test_options_become_keys(words, expected):
    config = config_of({ARGS: words})
    assert {key: getattr(config, key) for key in expected} == expected


@pytest.mark.parametrize("form", ["{}", "'{}'"])
def test_a_json_value_keeps_its_quotes(form):
    value = '{"enable_thinking": false}'
    config = config_of({ARGS: f"-m /m --chat-template-kwargs {form.format(value)} --jinja"})
    assert value_of(config.engine_args, "--chat-template-kwargs") == value


def test_the_engines_own_variables_yield_to_the_command_line():
    env = {ARGS: "-m /m -np 2", "LLAMA_ARG_N_PARALLEL": "9", "LLAMA_ARG_CTX_SIZE": "2048"}
    assert (config_of(env).slots, config_of(env).total_context) == (2, 2048)
    assert from_environment(env | {"LLAMA_API_KEY": "k"}, BOX).secrets == {"DROVER_API_KEYS": "k"}
    assert config_of({ARGS: "-m /m", "MAX_CONCURRENCY": "2"}).slots == 2


@pytest.mark.parametrize(
    ("words", "present", "taken"),
    [("-ngl 999", 0, 0), ("-ngl 999", 2, 2), ("", 1, 1), ("-ngl 0", 1, 0), ("-dev none", 1, 0)],
)
def test_a_gpu_is_asked_for_only_where_there_is_one(words, present, taken):
    setup = from_environment({ARGS: f"-m /m {words}"}, replace(BOX, gpus=present))
    config = setup.file.models["m"]
    assert config.gpus == taken
    assert ("999" in config.engine_args) == (taken == 2)
    assert bool(setup.notes) == (not present)


@pytest.mark.parametrize(("visible", "seen", "count"), [(None, 2, 2), ("1", 2, 1), (None, 0, 0)])
def test_gpus_are_those_that_the_driver_and_the_engine_see(
    tmp_path, monkeypatch, visible, seen, count
):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a, 9, L4; echo GPU-b, 9, L4\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr(machine, "find_engine", lambda **_: None)
    monkeypatch.setattr(machine, "devices", lambda *_: ["gpu"] * seen)
    with environment(PATH=str(tmp_path), **({"CUDA_VISIBLE_DEVICES": visible} if visible else {})):
        assert machine.this_machine().gpus == count


def test_a_spaces_defaults():
    config = config_of(SPACE, replace(BOX, gpus=1))
    assert (config.total_context, config.slots, config.gpus, config.cpus) == (4096, 1, 0, 8)
    assert shlex.join(config.engine_args) == (
        "--threads-batch 8 --batch-size 128 --ubatch-size 128 --cache-type-k f16 --cache-type-v f16"
        " --flash-attn on --log-verbosity 1 --no-mmap --warmup --threads 8 --threads-http 5"
    )
    assert from_environment(SPACE, BOX).file.port == 7860
    assert env_vars(SPACE) == {
        **{"OMP_PROC_BIND": "FALSE", "OMP_PLACES": "cores", "OMP_WAIT_POLICY": "PASSIVE"},
        **{"HF_HUB_CACHE": "/data/huggingface/hub", "DROVER_HOME": "/data/drover"},
    }
    assert "HF_HUB_CACHE" not in env_vars(SPACE | {"HF_HOME": "/mine"})
    assert "HF_HUB_CACHE" not in env_vars(SPACE, replace(BOX, has_data=False))


def test_a_spaces_values_as_people_type_them():
    typed = {"MODEL_FILE": "'t.gguf' ", "CTX_SIZE": ' "8k"', "THREADS": "2\r", "BATCH_SIZE": ""}
    typed |= {"PERF_PROFILE": "Low-Latency", "REASONING": "False", "MMAP": "TRUE"}
    config = config_of(SPACE | typed | {"CACHE_TYPE_K": "Q8_0", "FLASH_ATTN": "0"})
    assert (config.source, config.total_context) == ("org/Tiny-GGUF/t.gguf", 8192)
    flags = ("--threads-batch", "--batch-size", "--reasoning", "--cache-type-k", "--flash-attn")
    assert [value_of(config.engine_args, f) for f in flags] == ["2", "64", "off", "q8_0", "off"]
    assert "--mmap" in config.engine_args


def test_a_cached_model_is_never_downloaded():
    assert config_of(CACHED).source == "Org/Tiny/q4/tiny.gguf"
    assert env_vars(CACHED) == {"HF_HUB_CACHE": RUNPOD_CACHE, "HF_HUB_OFFLINE": "1"}
    elsewhere = CACHED | {"HF_HUB_CACHE": "/mine"}
    assert env_vars(elsewhere)["HF_HUB_CACHE"] == "/mine"
    assert env_vars(elsewhere, replace(BOX, has_runpod_cache=True))["HF_HUB_CACHE"] == RUNPOD_CACHE


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({ARGS: " "}, "no model is set"),
        ({ARGS: "-c 512"}, f"{ARGS} names no model"),
        ({ARGS: "-m /m --port=1"}, f"{ARGS}: --port is not allowed"),
        ({ARGS: "-m /m --tools all"}, f"{ARGS}: --tools is not allowed"),
        ({ARGS: "-m /m --api-key 'hunter2"}, f"{ARGS}: no closing quotation"),
        ({ARGS: "-m /m --api-key hunter2 more"}, f"{ARGS}: --api-key takes one value"),
        ({ARGS: "-m /m --api-key-file /none"}, f"{ARGS}: --api-key-file: "),
        ({ARGS: "llama-server -m /m"}, f"{ARGS}: the first word must be a flag"),
        ({ARGS: "-m /m -c big"}, f"{ARGS}: --ctx-size is 'big'"),
        ({ARGS: "-hf a/b"} | CACHED, "LLAMA_CACHED_MODEL and .* each name a model"),
        ({ARGS: "-m /m"} | CACHED, "LLAMA_CACHED_MODEL and .* each name a model"),
        ({"LLAMA_CACHED_GGUF_PATH": "m.gguf"}, "set LLAMA_CACHED_MODEL"),
        ({"MODEL_NAME": "llama"}, "MODEL_NAME: 'llama' is not a model source"),
        (SPACE | {"API_PASSWORD": "hunter2,3"}, "API_PASSWORD holds a comma"),
        (SPACE | {"API_PASSWORD": "“hunter2”"}, "API_PASSWORD must be printable ASCII"),
        *(
            (SPACE | {name: "-7"}, f"{name} is '-7', but must be")
            for name in ("PORT", "CTX_SIZE", "MMAP", "PERF_PROFILE", "MAX_CONCURRENCY", "THREADS")
        ),
    ],
)
def test_an_error_names_the_variable_and_no_secret(env, message):
    with pytest.raises(ConfigError, match=message) as caught:
        from_environment(env, BOX)
    assert "hunter2" not in str(caught.value)


def test_the_two_contexts_exclude_each_other():
    with pytest.raises(ConfigError, match="total_context: set this or `context`"):
        ModelConfig.parse({"source": "/m", "context": 512, "total_context": 0})


@pytest.fixture
def launches(monkeypatch):
    """What `drover serve` would have served, with the environment that its cluster would get."""
    seen = []

    @contextmanager
    def serving(file, address, **_):
        seen.append((file, dict(os.environ), cache_root()))
        raise KeyboardInterrupt
        yield

    monkeypatch.setattr("serve_app.cli.serve.serving", serving)
    monkeypatch.setattr("serve_app.cli.runpod.serving", serving)
    monkeypatch.setattr(from_env, "this_machine", lambda: BOX)
    return seen


@pytest.mark.parametrize("env", [SPACE, CACHED], ids=["space", "cached"])
def test_the_printed_config_serves_the_same_and_holds_no_secret(env, launches, tmp_path, capsys):
    (tmp_path / "keys").write_bytes("# ours\r\nsecret3\r\n".encode("utf-16"))
    words = f"--api-key secret2 --api-key-file {tmp_path}/keys -hft secret4 --grammar 'a ::= \"b\"'"
    env = env | {ARGS: words, "API_PASSWORD": '"secret1"', "DROVER_API_KEYS": ""}
    env |= {"LANGSEARCH_API_KEY": "secret5", "ENABLE_TOOLS": "1"}
    with environment(**env):
        drover("check", "--from-env")
    printed = capsys.readouterr()
    assert "secret" not in printed.out + printed.err
    assert "set DROVER_API_KEYS in the environment, to the value of API_PASSWORD" in printed.out
    (tmp_path / "c.yaml").write_text(printed.out)
    with environment(**env):
        drover("serve")
    with environment():
        drover("serve", str(tmp_path / "c.yaml"))

    (direct, inherited, cache), (saved, _, same_cache) = launches
    assert (saved.models, saved.ingresses) == (direct.models, direct.ingresses)
    assert (saved.host, saved.port) == (direct.host, direct.port)
    assert [a["runtime_env"] for a in saved.apps] == [a["runtime_env"] for a in direct.apps]
    assert str(cache) == str(same_cache) == env_vars(env)["HF_HUB_CACHE"]
    assert inherited["DROVER_API_KEYS"] == "secret1,secret2,secret3"
    assert inherited["HF_TOKEN"] == "secret4"


def test_a_signed_url_is_printed_without_its_signature(launches, tmp_path, capsys):
    with environment(**{ARGS: "-mu https://me:secret@files.example/m.gguf?sig=secret"}):
        drover("check", "--from-env")
    (tmp_path / "c.yaml").write_text(printed := capsys.readouterr().out)
    assert "secret" not in printed
    assert load(tmp_path / "c.yaml").models["m"].source == "https://files.example/m.gguf"


def test_a_container_serves_without_a_key_only_when_told_to(launches):
    with environment(**SPACE, API_PASSWORD=" "), pytest.raises(ConfigError, match="API_PASSWORD"):
        drover("serve")
    with environment(**SPACE, DROVER_ALLOW_UNAUTHENTICATED="True"):
        drover("serve")
    with environment(**SPACE):
        drover("serve", "--host", "127.0.0.1")
    with environment(**CACHED, RUNPOD_WEBHOOK_GET_JOB="http://127.0.0.1:9/never-asked"):
        drover("serve")
    assert [(f.host, f.ingresses["ingress"].allow_unauthenticated) for f, *_ in launches] == [
        ("0.0.0.0", True),
        ("127.0.0.1", False),
        ("127.0.0.1", False),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["serve", "--address", "auto"], "--address goes with a config or --model"),
        (["check"], "give a config or --from-env"),
        (["check", "--from-env"], "no model is set"),
        (["runpod"], "give --test-input"),
        (["runpod", "--test_input", "{}"], "must be a job"),
    ],
)
def test_with_nothing_to_go_on_a_command_says_what_to_give(words, message):
    with environment(), pytest.raises(ConfigError, match=message):
        drover(*words)
