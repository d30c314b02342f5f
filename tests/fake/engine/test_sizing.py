"""Sizes on GPUs and nodes that this machine does not have."""

from dataclasses import replace

import pytest

from serve_app.cluster.planning import engine_plan
from serve_app.engine.options.arguments import arguments, value_of
from serve_app.engine.prompt_cache.kv_store import fingerprint
from serve_app.errors import DoesNotFit, EngineError
from tests.support import fake_engine
from tests.support.engines import fake_binary, option, running
from tests.support.gguf_files import write_gguf
from tests.support.sizing import GIB, MIB, planned


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans a model of `weights` GiB whose tokens take 128 KiB each, on GPUs of 24 GiB."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4")
    keys = {"llama.block_count": 32, "llama.context_length": 262_144}
    source = write_gguf(tmp_path / "m.gguf", keys=keys)

    def make(weights, free_mib=None, trained=None, more="", **args):
        binary = fake_binary(tmp_path / f"engine-{free_mib}", gpu_free_mib=free_mib)
        if trained:
            write_gguf(source, keys=keys | {"llama.context_length": trained})
        words = f"--fake-weights {weights * 1024} --fake-token 128 {more}"
        return planned(binary, source, engine_args=words, **args)

    return make


def flags(plan, *names):
    return tuple(value_of(arguments(plan, plan.weights.parent), name) for name in names)


class Pins(dict):
    def claim(self, key, value):
        return self.setdefault(key, value)


@pytest.mark.parametrize(
    ("weights", "args", "layers"),
    [
        (16, {"gpus": 1}, "999"),
        (16, {"gpus": 0.5}, "18"),
        (6, {"gpus": 0.5, "free_mib": 6144}, "17"),
        (40, {"gpus": 2}, "999"),
        (40, {"gpus": 1}, "17"),
    ],
)
def test_the_engine_places_the_layers_within_the_grant(plan, weights, args, layers):
    made = plan(weights, context=8192, **args)
    assert flags(made, "--n-gpu-layers" if layers == "999" else "-ngl", "--fit") == (layers, "off")
    assert max(made.footprint.devices) <= min(args["gpus"], 1) * 24 * GIB - 640 * MIB
    assert made.footprint.spilled == (weights + 4) * GIB - sum(made.footprint.devices)
    assert any("runs on the CPU" in note for note in made.notes) == (layers != "999")


async def test_the_engine_gets_its_grant_and_its_layers(plan):
    async with running(plan(16, gpus=0.5, context=8192)) as supervisor:
        pid = supervisor.snapshot().pid
        assert (option(pid, "--device"), option(pid, "-ngl")) == ("CUDA0", "18")
        assert fake_engine.inspect(pid)["env"]["CUDA_VISIBLE_DEVICES"] == "3,4"


def test_an_engine_that_finds_no_gpu_does_not_fall_to_the_cpu(plan, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(EngineError, match="finds no GPU"):
        plan(1, gpus=1)


def test_layers_that_are_set_by_hand_are_counted_and_kept(plan):
    made = plan(40, gpus=1, context=8192, more="-ngl 8")
    assert made.footprint.devices == (11 * GIB,) and not made.notes
    assert flags(made, "--n-gpu-layers", "-ngl") == (None, "8")
    assert (
        "puts 44.0 GiB on GPUs where it has 23.4"
        in plan(40, gpus=1, context=8192, more="-ngl 99").notes[0]
    )


def test_with_another_builds_figures_the_server_fits_itself_to_the_grant(plan, monkeypatch):
    monkeypatch.setattr(engine_plan, "estimator", lambda binary, _: replace(binary, build="other"))
    made = plan(16, gpus=0.5, context=8192)
    assert flags(made, "--n-gpu-layers", "--fit", "--fit-target") == (None, "on", "12928")
    assert made.footprint.spilled == 8 * GIB + 640 * MIB


def test_with_no_figures_only_the_files_are_counted_and_it_says_so(plan, monkeypatch):
    monkeypatch.setattr(engine_plan, "estimator", lambda *_: None)
    made = plan(16, context="auto")
    assert (made.context, made.footprint.weights) == (4096, made.weights.stat().st_size)
    assert "`drover engine upgrade`" in made.notes[0]
    assert flags(plan(16, gpus=0.5), "--n-gpu-layers", "--fit") == (None, "on")


def test_replicas_that_follow_a_guess_say_so(plan, monkeypatch):
    pins = Pins()
    with monkeypatch.context() as patch:
        patch.setattr(engine_plan, "estimator", lambda *_: None)
        plan(4, context="auto", pins=pins)
    later = plan(4, context="auto", pins=pins)
    assert later.context == 4096 and "had no figures" in later.notes[0]


def test_an_encoder_shortens_its_context_to_stay_on_its_gpu(plan):
    made = plan(23, gpus=1, task="embed", context="auto")
    assert (made.context, made.config.slots, made.footprint.spilled) == (3072, 1, 0)


def test_a_share_too_small_for_a_layer_is_refused_with_figures(plan):
    with pytest.raises(DoesNotFit, match=r"too little for a layer.*40\.0 GiB.*more GPUs"):
        plan(40, gpus=0.03)
    with pytest.raises(DoesNotFit, match="too little"):
        plan(40, gpus=1, free_mib=0)


def test_a_model_that_cannot_fit_gets_the_figures_and_what_would(plan):
    figures = r"takes 24\.6 GiB .*131,072 tokens 16\.0 GiB, prompt cache 512\.0 MiB.*is 16\.0 GiB"
    with pytest.raises(DoesNotFit, match=f"{figures}.*`context: 14336`, or with `slots: 1`$"):
        plan(8, memory=16 * GIB, context="32k")
    assert plan(8, memory=16 * GIB, context=14336).footprint.host <= 16 * GIB


def test_a_default_prompt_cache_shrinks_before_a_model_is_refused(plan):
    needed = plan(8, prompt_cache="512MiB").footprint.host
    made = plan(8, memory=needed - 100 * MIB)
    assert flags(made, "--cache-ram") == ("412",) and "only 412.0 MiB" in made.notes[0]
    with pytest.raises(DoesNotFit):
        plan(8, memory=needed - 100 * MIB, prompt_cache="512MiB")


@pytest.mark.parametrize("away", [{"gpus": 1}, {"nodes": 2, "trusted_network": True}])
def test_the_prompt_cache_must_fit_the_node_wherever_the_weights_are(plan, away):
    plan(16, memory=4 * GIB, **away)
    with pytest.raises(DoesNotFit, match="a smaller `prompt_cache`"):
        plan(16, memory=4 * GIB, prompt_cache="5GiB", **away)


@pytest.mark.parametrize(
    ("weights", "args", "context", "slots"),
    [
        (4, {}, 44, 4),
        (16, {}, 42, 2),
        (16, {"slots": 4}, 30, 4),
        (40, {}, 32, 1),
        (4, {"gpus": 1}, 38, 4),
        (4, {"gpus": 0.5}, 59, 1),
        (22, {"gpus": 1}, 11, 1),
        (40, {"gpus": 1}, 32, 1),
        (4, {"trained": 8192}, 8, 4),
        (4, {"trained": 8192, "sleep_after_s": 9}, 8, 2),
        (4, {"trained": 8192, "sleep_after_s": 9, "slots": 4}, 8, 4),
        (4, {"sleep_after_s": 9}, 44, 4),
        (1, {"sleep_after_s": 9}, 16, 1),
        (1, {"sleep_after_s": 9, "slots": 2, "trained": 65536}, 64, 2),
    ],
)
def test_auto_fills_half_of_the_node_or_the_gpu_grant(plan, weights, args, context, slots):
    made = plan(weights, context="auto", **args)
    assert (made.context, made.config.slots) == (context * 1024, slots)
    assert flags(made, "--ctx-size", "--parallel") == (str(context * 1024 * slots), str(slots))
    assert weights == 40 or (made.footprint.host <= 32 * GIB and not made.footprint.spilled)


def test_replicas_on_unlike_nodes_agree_and_saved_caches_outlast_a_change(plan):
    pins = Pins()
    first = plan(4, context="auto", pins=pins)
    second = plan(4, context="auto", pins=pins, memory=128 * GIB)
    assert (second.context, second.config.slots) == (first.context, first.config.slots)
    with pytest.raises(DoesNotFit):
        plan(4, context="auto", pins=pins, memory=16 * GIB)
    alone = plan(4, context="auto", memory=128 * GIB)
    assert alone.context > first.context and fingerprint(alone) == fingerprint(first)


def test_the_default_prompt_cache_holds_a_conversation_where_memory_allows(plan):
    assert 4 * GIB < plan(4, context="32k").config.prompt_cache < 4.1 * GIB
    assert 512 * MIB < plan(4, context="32k", memory=24 * GIB).config.prompt_cache < 4 * GIB
    assert plan(4, context="32k", prompt_cache="512MiB").config.prompt_cache == 512 * MIB
    assert plan(4, context=1024).config.prompt_cache == 512 * MIB


def test_one_conversation_may_fill_a_unified_pool(plan):
    assert 1 * GIB < plan(4, total_context=32768).config.prompt_cache < 1.1 * GIB
    assert 4 * GIB < plan(4, total_context=32768, more="-kvu").config.prompt_cache < 4.1 * GIB


def test_a_total_context_of_zero_is_the_trained_length_or_what_fits(plan):
    assert flags(plan(4, total_context=0), "--ctx-size") == ("0",)
    assert flags(plan(4, total_context=0, memory=10 * GIB), "--ctx-size") == (str(27 * 1024),)
