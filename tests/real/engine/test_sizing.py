"""What is planned for real models' shapes, against what the real engine then does."""

import logging
import re
from functools import partial

import pytest

from serve_app.cluster.planning import engine_plan
from serve_app.engine.options.arguments import arguments, value_of
from serve_app.engine.options.gpu import OVERHEAD
from serve_app.engine.options.machine_settings import machine_settings
from serve_app.engine.sizing.advice import advice
from serve_app.errors import ConfigError, DoesNotFit
from tests.support import assets, lavapipe, shapes
from tests.support.engines import ask, cached, chat, content, make_plan, option, running, until
from tests.support.gguf_files import write_gguf
from tests.support.sizing import GIB, MIB, planned, sizer

VERBOSE = "--log-verbosity 4"
NARROW_WINDOW = "--override-kv gemma3.attention.sliding_window=int:128"


def allocated(caplog, what):
    """The bytes of these buffers, by the engine's log."""
    return sum(map(float, re.findall(rf"{what} buffer size = +([\d.]+) MiB", caplog.text))) * MIB


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr("serve_app.engine.process.log._BURST", 10**5)
    caplog.set_level(logging.INFO, "drover.engine")
    return caplog


@pytest.mark.parametrize(
    ("shape", "more"),
    [*((name, "") for name in shapes.SHAPES), ("dense", "-ctk q8_0 -ctv q4_0")],
)
async def test_the_engine_allocates_the_cache_that_was_planned(engine, log, shape, more):
    args = {"context": 16384 if shape == "vision" else 2048, "slots": 2}
    plan = planned(engine, shapes.path(shape), engine_args=f"{VERBOSE} {more}", **args)
    async with running(plan) as supervisor:
        assert option(supervisor.snapshot().pid, "--ctx-checkpoints") == str(plan.checkpoints)
    assert plan.footprint.kv_cache == pytest.approx(allocated(log, "(?:KV|RS)"), rel=0.05)
    assert bool(plan.footprint.checkpoints) == (shape in ("sliding", "hybrid"))


@pytest.mark.parametrize(
    ("shape", "more", "args"),
    [
        ("sliding", f"-kvu {NARROW_WINDOW}", {}),
        ("sliding", f"-kvu {NARROW_WINDOW} -ub 64", {"total_context": 768}),
        ("sliding", f"-kvu {NARROW_WINDOW} --no-kv-unified", {}),
        ("sliding", f"-kvu {NARROW_WINDOW} --swa-full", {"context": 512}),
        ("sliding", f"{NARROW_WINDOW} --swa-full -ctk q8_0", {"context": 512}),
        ("hybrid", "--kv-unified", {}),
        (
            "hybrid",
            "-ctk q4_0 -ctv q4_0 -ctkd q8_0 -ctvd f32",
            {"draft": "vision", "context": "16k"},
        ),
        ("vision", f"-kvu {NARROW_WINDOW} -ctvd q8_0", {"draft": "sliding"}),
        ("vision", f"--swa-full {NARROW_WINDOW} -ub 64", {"draft": "sliding", "context": 512}),
    ],
)
async def test_engine_args_that_change_the_cache_are_counted(each_engine, log, shape, more, args):
    size = {} if "total_context" in args else {"context": 768}
    args = size | {"slots": 3, "mmproj": False} | args
    if "draft" in args:
        args["draft"] = str(shapes.path(args["draft"]))
    plan = planned(each_engine, shapes.path(shape), engine_args=f"{VERBOSE} {more}", **args)
    async with running(plan):
        pass
    assert plan.footprint.kv_cache == pytest.approx(allocated(log, "(?:KV|RS)"), rel=0.05)


def test_a_variable_counts_as_its_flag_does(engine, monkeypatch):
    def cache(words=""):
        return planned(engine, shapes.path("sliding"), engine_args=words).footprint.kv_cache

    split, unified = cache(), cache("-kvu")
    monkeypatch.setenv("LLAMA_ARG_KV_UNIFIED", "1")
    assert cache() == unified < split == cache("-no-kvu")


def test_files_that_only_engine_args_names_count(engine, tmp_path):
    def weights(words=""):
        return planned(engine, shapes.path("dense"), slots=2, engine_args=words).footprint.weights

    lora, small = shapes.lora(), tmp_path / "small"
    small.write_bytes(bytes(1000))
    words = f"--lora-scaled {lora}:0.5,{lora}:1 --control-vector {small} -lcs {small}"
    words += f" --control-vector-scaled {small}:-1 --control-vector {tmp_path}/absent"
    assert weights(words) - weights() == 2 * lora.stat().st_size + 4 * 1000


def test_a_sliding_window_is_counted_for_each_slot(each_engine):
    plan = planned(each_engine, shapes.path("sliding"), slots=8, engine_args="-ub 512")
    assert plan.footprint.kv_cache == 7552 * MIB


def test_a_quantised_cache_fits_where_the_plain_one_is_refused(engine):
    args = {"memory": 4 * GIB, "context": "32k", "slots": 1}
    with pytest.raises(DoesNotFit, match="`engine_args: -ctk q8_0 -ctv q8_0`"):
        planned(engine, shapes.path("dense"), **args)
    planned(engine, shapes.path("dense"), engine_args="-ctk q8_0 -ctv q8_0", **args)


def test_the_projector_the_draft_and_adapters_count(engine):
    def footprint(shape, **args):
        return planned(engine, shapes.path(shape), **args).footprint

    plain, drafted = footprint("dense"), footprint("dense", draft=str(shapes.path("dense")))
    assert (drafted.weights, drafted.kv_cache) == (2 * plain.weights, 2 * plain.kv_cache)
    adapted = footprint("dense", lora=str(shapes.lora()))
    assert adapted.weights - plain.weights == shapes.lora().stat().st_size
    seeing, blind = footprint("vision"), footprint("vision", mmproj=False)
    assert seeing.weights - blind.weights == shapes.projector().stat().st_size


async def test_a_checkpoint_holds_the_drafts_state_too(engine, log):
    file = shapes.path("hybrid")
    plan = planned(engine, file, draft=str(file), slots=1, engine_args=f"{VERBOSE} -ctxcp 3")
    async with running(plan) as supervisor:
        await ask(supervisor, chat("one two three " * 20))
    size = float(re.findall(r"created context checkpoint .* size = ([\d.]+) MiB", log.text)[0])
    assert plan.footprint.checkpoints == pytest.approx(3 * size * MIB, rel=0.05)


def test_weights_that_are_repacked_count_and_a_smaller_quantisation_is_named(engine, tmp_path):
    file = shapes.full_size("Llama-3.3-70B", tmp_path)
    measure = sizer(engine, file, 32 * GIB, context=4096, slots=1)
    plan = measure.sized(measure.shape())
    assert plan.footprint.weights == pytest.approx(file.stat().st_size, rel=0.01)
    # A Q4_K tensor is copied into the CPU's own layout where that has AVX2 or dot products.
    assert 0 < plan.footprint.mapped < plan.footprint.weights / 2
    assert planned(engine, shapes.path("dense"), engine_args="--no-mmap").footprint.mapped == 0
    quants = [("Q8_0", 70 * GIB), ("Q3_K_M", 32 * GIB), ("Q2_K", 25 * GIB), ("IQ1_S", 15 * GIB)]
    assert advice(measure, plan, quants) == "It would fit with the quantisation Q2_K (25.0 GiB)"


def test_auto_gives_an_agent_its_context_on_a_small_machine(engine):
    plan = planned(engine, shapes.path("dense"), 24 * GIB, context="auto")
    assert plan.context >= 32768 and plan.config.slots == 1
    assert 11.5 * GIB < plan.footprint.total <= 12 * GIB
    assert plan.config.prompt_cache > plan.footprint.kv_cache


@pytest.mark.parametrize(("cache", "kept"), [({}, True), ({"prompt_cache": "8MiB"}, False)])
async def test_a_conversation_is_kept_or_counted(engine, caplog, cache, kept):
    plan = planned(engine, shapes.path("dense"), context=1024, slots=1, **cache)
    first = "one two three " * 40
    async with running(plan) as supervisor:
        await ask(supervisor, chat(first))
        await ask(supervisor, chat("Another matter.", system="Be brief."))
        assert (await cached(supervisor, chat(first)) > 120) == kept
        if not kept:
            await until(lambda: supervisor.snapshot().prompts_not_kept)
    assert ("raise `prompt_cache`" in caplog.text) != kept


async def test_a_whole_model_as_a_draft_is_used(each_engine, chat_gguf):
    plan = planned(each_engine, chat_gguf, context=256, slots=1, draft=str(chat_gguf))
    async with running(plan) as supervisor:
        reply = await ask(supervisor, chat("Count to ten.", max_tokens=12))
    assert reply["timings"]["draft_n_accepted"] > 0


async def speculation(plan, log):
    """Drover's `--spec-type` and the types that the engine used. Checks the plan's cache too."""
    async with running(plan) as supervisor:
        reply = await ask(supervisor, chat("Count to ten.", max_tokens=8, ignore_eos=True))
    assert reply["timings"]["draft_n"] > 0
    assert plan.footprint.kv_cache == pytest.approx(allocated(log, "(?:KV|RS)"), rel=0.05)
    used = re.findall(r"adding speculative implementation '(.+)'", log.text)
    return value_of(arguments(plan, plan.weights.parent), "--spec-type"), set(used)


@pytest.mark.parametrize(
    ("model", "draft", "more", "named", "used"),
    [
        ("hybrid", shapes.mtp, "", None, {"draft-mtp"}),
        ("hybrid", partial(shapes.mtp, True), "--spec-draft-n-max 5 -kvu", None, {"draft-mtp"}),
        ("vision", shapes.dflash, "-ctkd q8_0", None, {"draft-dflash"}),
        ("hybrid", shapes.mtp, "--spec-default", "draft-mtp", {"draft-mtp", "ngram-mod"}),
        ("hybrid", partial(shapes.mtp, True, 32), "", "draft-simple", {"draft-simple"}),
        (
            "hybrid",
            partial(shapes.mtp, True),
            "--spec-type draft-simple",
            "draft-simple",
            {"draft-simple"},
        ),
    ],
    ids=["mtp", "mtp-in-a-model", "dflash", "with-n-grams", "too-narrow", "the-users-choice"],
)
async def test_the_engine_detects_a_head_where_it_can(engine, log, model, draft, more, named, used):
    args = {"context": "16k", "slots": 2, "mmproj": False, "engine_args": f"{VERBOSE} {more}"}
    plan = planned(engine, shapes.path(model), draft=str(draft()), **args)
    assert await speculation(plan, log) == (named, used)


async def test_a_build_that_detects_no_head_is_told_its_type(log):
    args = {"draft": str(shapes.mtp()), "slots": 1, "engine_args": VERBOSE}
    plan = planned(assets.binary("conda-forge"), shapes.path("hybrid"), **args)
    assert (await speculation(plan, log))[1] == {"draft-mtp"}


async def test_a_models_own_mtp_layers_count_once_they_are_used(each_engine, log):
    args = {"context": "16k", "slots": 1}
    words = f"{VERBOSE} --spec-type draft-mtp"
    plan = planned(each_engine, shapes.mtp(True), engine_args=words, **args)
    assert await speculation(plan, log) == ("draft-mtp", {"draft-mtp"})
    unused = planned(each_engine, shapes.mtp(True), **args).footprint
    assert unused.weights < plan.footprint.weights and unused.kv_cache < plan.footprint.kv_cache


@pytest.mark.parametrize("head", [shapes.mtp, shapes.dflash])
def test_a_head_is_refused_as_a_model(engine, head):
    with pytest.raises(ConfigError, match="can't run alone; set `source` to its model"):
        planned(engine, head())


async def test_an_unknown_architecture_points_to_an_upgrade(engine, tmp_path):
    file, advised = write_gguf(tmp_path / "m.gguf", arch="llama99"), "arch.*drover engine upgrade"
    with pytest.raises(ConfigError, match=advised):
        planned(engine, file)
    with pytest.raises(ConfigError, match=advised):
        async with running(make_plan(engine, file)):
            pass


async def test_a_machines_config_file_is_shown_or_refused(engine, chat_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    plain = planned(engine, chat_gguf)
    (file := tmp_path / "llama.cpp/config.ini").parent.mkdir()
    file.write_text("[*]\nport = 1\nctx-size = 99\ncache-type-k = q8_0\n[other]\ntools = all\n")
    plan = planned(engine, chat_gguf)
    assert plan.notes == (f"{file} also sets cache-type-k",)
    assert plan.footprint.kv_cache < plain.footprint.kv_cache
    for line in ("tools = all", "hf = a/b", "LLAMA_ARG_TOOLS = all", "api-key = hunter2"):
        file.write_text(line)
        with pytest.raises(ConfigError, match=f"{file} sets {line.split()[0]} for") as caught:
            machine_settings(plan, {"XDG_CONFIG_HOME": str(tmp_path)})
        assert "hunter2" not in str(caught.value)


async def test_a_machines_router_settings_do_no_harm(engine, chat_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (file := tmp_path / "llama.cpp/config.ini").parent.mkdir()
    file.write_text("models-dir = /no\nmodels-preset = /no\nmodels-max = 2\nmodels-autoload = 0\n")
    plan = planned(engine, chat_gguf, context=256, slots=1)
    async with running(plan) as supervisor:
        assert content(await ask(supervisor, chat("Hello"))) and not plan.notes


@pytest.fixture
def gpu_engine(monkeypatch):
    for name, value in lavapipe.environment().items():
        monkeypatch.setenv(name, value)
    return assets.gpu_binary()


def share(plan, room):
    """The grant that leaves this much of the GPU."""
    return (room + OVERHEAD) / plan.gpus[0].total_bytes


async def test_a_gpu_gives_the_cpus_answer_whole_or_in_part(gpu_engine, log):
    async def answer(gpus):
        args = {"context": 256, "slots": 1, "mmproj": False, "engine_args": VERBOSE}
        plan = planned(gpu_engine, shapes.path("vision"), gpus=gpus, **args)
        log.clear()
        async with running(plan) as supervisor:
            reply = await ask(supervisor, chat("Hello", max_tokens=1, logprobs=True))
        return plan, (content(reply), reply["choices"][0]["logprobs"]["content"][0]["logprob"])

    # Random weights make many words almost equally likely, so only the first is compared.
    _, (word, logprob) = await answer(0)
    expected = (word, pytest.approx(logprob, abs=0.1))
    whole, text = await answer(1)
    assert text == expected and not whole.notes and "offloaded 5/5 layers" in log.text
    assert allocated(log, r"Vulkan0 +\w+") <= whole.footprint.devices[0] + 3 * MIB

    room = whole.footprint.devices[0] - 2 * MIB
    part, text = await answer(share(whole, room))
    assert text == expected and "runs on the CPU" in part.notes[0]
    assert "offloaded 5/5 layers" not in log.text and allocated(log, r"Vulkan0 +\w+") <= room


def test_experts_are_the_first_to_leave_a_full_gpu(gpu_engine):
    args = {"context": 1024, "slots": 1}
    whole = planned(gpu_engine, shapes.path("experts"), gpus=1, **args)
    room = whole.footprint.devices[0] - 150 * MIB
    plan = planned(gpu_engine, shapes.path("experts"), gpus=share(whole, room), **args)
    assert dict(plan.offload)["-ngl"] == "49" and "exps=CPU" in dict(plan.offload)["-ot"]
    assert room * 0.8 < plan.footprint.devices[0] <= room


@pytest.mark.parametrize(("more", "part"), [("-nkvo", 0), ("-devd none", 0.5), ("-ngld 0", 0.5)])
async def test_a_drafts_cache_is_counted_where_the_engine_puts_it(gpu_engine, log, more, part):
    file = shapes.path("vision")
    # A short context keeps the warm-up short, and with f32 its cache is still a whole MiB.
    words = f"{VERBOSE} -ctk f32 -ctv f32 -ctkd f32 -ctvd f32 {more}"
    args = {"gpus": 1, "context": 256, "slots": 1, "mmproj": False, "engine_args": words}
    plan = planned(gpu_engine, file, draft=str(file), **args)
    async with running(plan):
        pass
    assert allocated(log, "Vulkan0 +KV") == plan.footprint.kv_cache * part
    alone = planned(gpu_engine, file, **args).footprint.devices[0]
    assert plan.footprint.devices[0] == (alone if part else 2 * alone)


@pytest.mark.parametrize("own", ["--cpu-moe", "-ot ffn_up=CPU"])
async def test_a_users_own_placement_of_tensors_stays_within_the_grant(gpu_engine, log, own):
    args = {"context": 4096, "slots": 2, "mmproj": False, "engine_args": f"{VERBOSE} {own}"}
    whole = planned(gpu_engine, shapes.path("vision"), gpus=1, **args)
    room = whole.footprint.devices[0] - 6 * MIB
    plan = planned(gpu_engine, shapes.path("vision"), gpus=share(whole, room), **args)
    async with running(plan):
        pass
    assert re.search("offloaded [1-4]/5 layers", log.text)
    assert allocated(log, r"Vulkan0 +\w+") <= room


def test_a_users_own_placement_may_fill_a_whole_gpu(gpu_engine):
    args = {"gpus": 1, "slots": 1, "engine_args": "--cpu-moe"}
    full = planned(gpu_engine, shapes.path("experts"), context="16k", **args)
    assert full.footprint.devices[0] > full.gpus[0].free_bytes - OVERHEAD
    assert dict(full.offload)["--n-gpu-layers"] == "999" and "may not start" in full.notes[0]
    part = planned(gpu_engine, shapes.path("experts"), context="32k", **args)
    assert 0 < int(dict(part.offload)["--n-gpu-layers"]) < 48 and part.footprint.spilled


async def test_a_users_placement_keeps_to_the_grant_with_borrowed_figures(
    gpu_engine, engine, log, monkeypatch
):
    monkeypatch.setattr(engine_plan, "estimator", lambda *_: engine)
    args = {"context": 4096, "slots": 2, "mmproj": False, "engine_args": f"{VERBOSE} --cpu-moe"}
    whole = planned(gpu_engine, shapes.path("vision"), gpus=1, **args)
    room = whole.footprint.devices[0] // 2
    async with running(planned(gpu_engine, shapes.path("vision"), gpus=share(whole, room), **args)):
        pass
    assert re.search("offloaded [1-4]/5 layers", log.text)
    assert allocated(log, r"Vulkan0 +\w+") <= room


@pytest.mark.parametrize("flags", ["-lv 1", "--log-disable"])
def test_an_engine_that_hides_dropped_prompts_is_pointed_out(engine, chat_gguf, flags):
    assert "not counted" in planned(engine, chat_gguf, engine_args=flags).notes[0]
    assert not planned(engine, chat_gguf, engine_args="-lv 2").notes
