"""The same variables, given to Drover and to bare llama-server."""

import json
import os
import re
import subprocess
import sys

import psutil
import pytest

from serve_app.compat.environment.machine import Machine
from serve_app.compat.environment.setup import from_environment
from serve_app.engine.install.quantize import quantize
from serve_app.engine.options.plan import Plan
from serve_app.engine.process.client import Client
from serve_app.engine.process.scratch import Scratch
from serve_app.errors import EngineLost, ModelError
from serve_app.store.prepare import prepare
from tests.support import assets
from tests.support.api_clients import CHAT, user
from tests.support.cluster import ROOT
from tests.support.compat import environment, serving_extras
from tests.support.engines import get, running, until
from tests.support.local_api import EngineBackend
from tests.support.netwatch import UNSHARE
from tests.support.search_service import found, search_service

BOX = Machine(cpus=1, cores=1, memory=2**33)
ARGS = "LLAMA_SERVER_CMD_ARGS"
SPACE = "-np 1 -b 128 -ub 128 -fa on -t 1"
LOG = "-lv 4 --log-file"


def allocations(log):
    """The last size that the engine logged for each kind of buffer."""
    kinds = r"(kv_cache: size|CPU compute buffer size|CPU\w* model buffer size) += +(.*)"
    return dict(re.findall(kinds, log.read_text(errors="replace")))


def shape(props):
    props = json.loads(props)
    return props["total_slots"], props["default_generation_settings"]["n_ctx"]


async def bare_shape(binary, words):
    scratch = Scratch()
    socket = str(scratch.path / "bare.sock")
    command = [binary.path, *words.split(), "--host", socket, "--no-warmup"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=os.environ | binary.env, **quiet)

    async def loaded():
        assert process.poll() is None
        try:
            return (await Client(socket).fetch("/health"))[0] == 200
        except EngineLost:
            return False

    try:
        await until(loaded, 60)
        return shape((await Client(socket).fetch("/props"))[1])
    finally:
        process.kill()
        process.wait()
        scratch.remove()


@pytest.mark.parametrize(
    ("build", "env", "bare", "expected"),
    [
        ("default", {ARGS: "--ctx_size 1024 -ngl 999 -fa"}, "-c 1024 -fa on", (4, 1024)),
        ("default", {ARGS: "-c 1000 -np 3 --no-mmap"}, "-c 1000 -np 3 -lm none", (3, 512)),
        # The two builds size an unset context differently.
        ("conda-forge", {ARGS: "-np 2"}, "-np 2", None),
        (
            "default",
            {"CTX_SIZE": "16k", "CACHE_TYPE_K": "q8_0", "REASONING": "False"},
            f"{SPACE} -c 16384 -ctk q8_0 -lm none",
            (1, 8192),
        ),
    ],
    ids=["shared", "divided", "unset", "space-beyond-trained"],
)
async def test_context_and_buffers_match(build, env, bare, expected, chat_gguf, tmp_path):
    binary, ours, theirs = assets.binary(build), tmp_path / "ours", tmp_path / "theirs"
    words = f"-m {chat_gguf} {env[ARGS]}" if ARGS in env else ""
    env = env | {ARGS: f"{words} {LOG} {ours}"} | ({} if words else {"MODEL_NAME": str(chat_gguf)})
    (config,) = from_environment(env, BOX).file.models.values()

    wanted = await bare_shape(binary, f"-m {chat_gguf} {bare} {LOG} {theirs}")
    async with running(Plan(binary, config, "m", chat_gguf, "generate", 4096, 1)) as supervisor:
        assert shape(await get(supervisor, "/props")) == wanted == (expected or wanted)
        assert (supervisor.facts.slots, supervisor.facts.context) == wanted
    assert allocations(ours) == allocations(theirs)
    assert len(allocations(ours)) >= 3


def test_a_cached_model_is_found_in_runpods_layout(engine, chat_gguf, tmp_path):
    file = tmp_path / "models--org--tiny-gguf/snapshots" / ("a" * 40) / "Q8/Tiny.gguf"
    file.parent.mkdir(parents=True)
    file.symlink_to(chat_gguf)
    env = {"LLAMA_CACHED_MODEL": "Org/Tiny-GGUF", "LLAMA_CACHED_GGUF_PATH": "Q8/Tiny.gguf"}
    served = from_environment(env | {"HF_HUB_CACHE": str(tmp_path)}, BOX).file
    config, requantize = served.models["tiny"], lambda *args: quantize(engine, *args)
    with environment(**served.apps[1]["runtime_env"]["env_vars"], DROVER_HOME=str(tmp_path)):
        assert prepare(config, quantize=requantize).weights == file
        with pytest.raises(ModelError, match="missing from the cache"):
            prepare(config.model_copy(update={"source": "Org/Other/m.gguf"}), quantize=requantize)


def test_the_model_answers_from_what_was_found_and_the_engine_sees_no_key(engine, chat_gguf):
    page = {"name": "Zorbia", "url": "https://z.example/", "summary": "Its capital is Quillville."}
    backend = EngineBackend(engine)
    with search_service() as service, environment(**service.env, API_PASSWORD="p"):
        service.plan = [found([page])]
        backend.add("m", chat_gguf)
        try:
            seen = psutil.Process(backend.snapshot("m").pid).environ()
            with serving_extras(backend) as api:
                messages = [*user("What is the capital of Zorbia?")]
                messages.append({"role": "assistant", "content": "The capital of Zorbia is"})
                asked = {"messages": messages, "max_tokens": 6, "temperature": 0}
                reply = api.whole(CHAT, **asked, web_search_options={}).choices[0].message
        finally:
            backend.close()
    assert "Quillville" in reply.content
    assert reply.annotations[0].url_citation.url == page["url"]
    assert {"ENABLE_TOOLS", "LANGSEARCH_API_KEY", "API_PASSWORD"} & seen.keys() == {"ENABLE_TOOLS"}


def test_the_sdks_local_modes_run_jobs_and_contact_nothing(chat_gguf, tmp_path):
    record = tmp_path / "record"
    watcher = [*UNSHARE, sys.executable, "-m", "tests.support.netwatch", record]
    done = subprocess.run(
        [*watcher, sys.executable, "-m", "tests.real.compat.under_sdk"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(record.read_text()) == []
