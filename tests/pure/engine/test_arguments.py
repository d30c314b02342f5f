from dataclasses import replace
from pathlib import Path

import pytest

from serve_app.engine.build.binary import Binary, Device, parse_flags, without_integrated
from serve_app.engine.options import gpu
from serve_app.engine.options.arguments import arguments, environment, value_of
from serve_app.engine.options.speculation import unused_draft
from serve_app.engine.options.template import template_source
from serve_app.engine.options.user_args import check_engine_args, split_options
from serve_app.errors import ConfigError
from tests.support.engines import make_plan

GIB = 2**30
COMMON = """
-m,    --model FNAME
--host HOST
-np,   --parallel N
-c,    --ctx-size N
-t,    --threads N
-b,    --batch-size N
-ub,   --ubatch-size N
-cram, --cache-ram N
-dev,  --device <dev1,dev2,..>
-ngl,  --gpu-layers, --n-gpu-layers N
-kvu,  --kv-unified, -no-kvu, --no-kv-unified
--cache-idle-slots, --no-cache-idle-slots
--metrics
--embedding, --embeddings
--rerank, --reranking
--jinja, --no-jinja
--lora FNAME
--rpc SERVERS
-mm,   --mmproj FILE
--chat-template-file FILE
--chat-template JINJA_TEMPLATE          list of built-in templates:
                                        chatml, llama3,
                                        zephyr
                                        (env: LLAMA_ARG_CHAT_TEMPLATE)
"""


def build(more):
    return Binary(Path("/bin/llama-server"), "test", "1", parse_flags(COMMON + more), COMMON + more)


OLD = build("--no-mmap\n--mlock\n-fa,   --flash-attn     enable it\n")
NEW = build(
    "-lm,   --load-mode MODE\n-fa,   --flash-attn [on|off|auto]\n-fit,  --fit [on|off]\n"
    "-md,   --model-draft FNAME\n--spec-type none,draft-simple\n"
)


def argv(binary=NEW, **config):
    return arguments(make_plan(binary, **config), Path("/run/x"))


def card(name="CUDA0", total=24, free=None):
    return Device(name, "Card", total * GIB, (total if free is None else free) * GIB)


def test_each_slot_gets_the_whole_context_and_the_cache_is_bounded():
    args = argv(context=1000, slots=3, prompt_cache="64MiB", plan={"threads": 5})
    flags = ("--ctx-size", "--parallel", "--cache-ram", "--threads", "--host")
    assert [value_of(args, f) for f in flags] == ["3072", "3", "64", "5", "/run/x/engine.sock"]


@pytest.mark.parametrize(
    ("args", "remedy"),
    [
        ("--port 1", "http_options"),
        ("--host=0.0.0.0", "http_options"),
        ("-hf a/b", "`source`"),
        ("-mu x", "`source`"),
        ("--gpt-oss-20b-default", "`source`"),
        ("--fim-qwen-7b-spec", "`source`"),
        ("-t 2 -np 8", "`slots`"),
        ("--ctx_size=8", "`context`"),
        (["-c 8"], "`context`"),
        ("--api-key hunter2", "DROVER_API_KEYS"),
        ("--slot_save-path x", "`kv_store`"),
        ("-cram -1", "`prompt_cache`"),
        ("--rpc a:1", "machines"),
        ("--tools=all", "shell"),
        ("-ag", "shell"),
        ("--mcp_servers_json {}", "shell"),
        ("--some-new-mcp-flag", "shell"),
        ("--media-path /", "shell"),
        ("--path /", "shell"),
        ("threads 2", "must be a flag"),
    ],
)
def test_owned_and_unsafe_flags_are_refused_in_every_spelling(args, remedy):
    with pytest.raises(ConfigError, match=remedy) as caught:
        check_engine_args(make_plan(NEW, engine_args=args).config.engine_args)
    assert "hunter2" not in str(caught.value)


def test_harmless_flags_pass():
    check_engine_args(["--spec-default", "--no-agent", "-n", "-1", "--lora-scaled", "a:0.5", "-C"])


def test_the_users_flags_replace_the_defaults():
    args = argv(engine_args="-t=3 --batch_size 64 -ngl 2 --no-jinja")
    assert args[-7:] == ["-t", "3", "--batch-size", "64", "-ngl", "2", "--no-jinja"]
    assert not {"--threads", "--n-gpu-layers", "--jinja", "--batch-size"} & set(args[:-7])


@pytest.mark.parametrize(
    ("binary", "given", "passed"),
    [
        (NEW, "--no-mmap", "--load-mode none"),
        (NEW, "--mlock", "--load-mode mmap+mlock"),
        (NEW, "--mlock --no-mmap", "--load-mode mlock"),
        (NEW, "-fa -kvu", "-fa on -kvu"),
        (OLD, "--load-mode none", "--no-mmap"),
        (OLD, "-lm mmap+mlock", "--mlock"),
        (OLD, "-fa on", "-fa"),
        (OLD, "-fa off -kvu", "none -kvu"),
    ],
)
def test_spellings_are_translated_both_ways(binary, given, passed):
    assert " ".join(argv(binary, engine_args=given)).endswith(" " + passed)


def test_an_unknown_flag_gets_a_suggestion():
    with pytest.raises(ConfigError, match=r"has no --thread; did you mean --threads\?"):
        argv(engine_args="--thread 2")


def test_a_feature_that_the_build_lacks_is_not_dropped():
    with pytest.raises(ConfigError, match="needs --model-draft"):
        argv(OLD, plan={"draft": Path("/d.gguf")})


def test_companion_files_reach_the_engine():
    files = {"mmproj": Path("/p"), "draft": Path("/d"), "loras": (Path("/a,b"), Path("/c"))}
    args = argv(plan=files)
    flags = ("--mmproj", "--model-draft", "--lora", "--spec-type")
    assert [value_of(args, f) for f in flags] == ["/p", "/d", '"/a,b",/c', "draft-simple"]


@pytest.mark.parametrize(("task", "flag"), [("embed", "--embeddings"), ("rerank", "--reranking")])
def test_an_encoder_takes_its_longest_input_in_one_batch(task, flag):
    args = argv(task=task, context=8192)
    assert flag in args
    assert value_of(args, "--ubatch-size") == value_of(args, "--batch-size") == "8192"


def test_unified_kv_keeps_idle_slots_for_the_store():
    assert "--no-cache-idle-slots" in argv(engine_args="-kvu", kv_store="/kv")
    assert "--no-cache-idle-slots" not in argv(engine_args="-kvu")


def test_a_template_is_a_name_text_or_a_file(tmp_path):
    assert "--no-jinja" in argv(chat_template="llama3")
    assert "--jinja" in argv(chat_template="chatml")
    assert value_of(argv(chat_template="{{ x }}"), "--chat-template-file")
    (tmp_path / "t").write_text("{{ é }}\r\n", encoding="utf-16")
    assert template_source(NEW, str(tmp_path / "t")) == "{{ é }}\n"
    with pytest.raises(ConfigError, match="did you mean 'zephyr'"):
        template_source(NEW, "zephir")


def test_the_environment_is_the_users_less_secrets_and_back_doors(monkeypatch):
    monkeypatch.setenv("DROVER_HOME", "/home")
    names = "HOST TOOLS N_PARALLEL STATIC_PATH HF_REPO MCP_SERVERS_JSON AGENT CTX_SIZE RPC"
    dropped = [f"LLAMA_ARG_{name}" for name in names.split()]
    dropped += ["LLAMA_API_KEY", "DROVER_API_KEYS", "HF_TOKEN"]
    kept = {"LLAMA_ARG_TOP_K": "5", "LD_LIBRARY_PATH": "/cuda", "CUDA_VISIBLE_DEVICES": "1"}
    given = dict.fromkeys(dropped, "x") | kept | {"OMP_NUM_THREADS": "64"}
    env = environment(make_plan(NEW, gpus=1, plan={"threads": 3}), given)
    assert env.items() >= kept.items()
    assert not env.keys() & set(dropped)
    assert (env["OMP_NUM_THREADS"], env["CUDA_CACHE_PATH"]) == ("3", "/home/cuda-kernels")


def test_a_cpu_replica_sees_no_gpu():
    assert environment(make_plan(NEW), {"CUDA_VISIBLE_DEVICES": "0"})["CUDA_VISIBLE_DEVICES"] == ""
    assert value_of(argv(), "--device") == "none"
    assert "--device" not in argv(plan={"extra_args": ("--rpc", "a:1")})


def test_the_planned_offload_gives_way_to_the_users():
    plan = {"gpus": (card(), card("CUDA1")), "offload": (("--n-gpu-layers", "7"),)}
    args = argv(gpus=2, plan=plan)
    assert (value_of(args, "--device"), value_of(args, "--n-gpu-layers")) == ("CUDA0,CUDA1", "7")
    assert "7" not in argv(gpus=2, plan=plan, engine_args="-ngl 3")


def test_the_engine_is_left_to_detect_a_draft_head():
    assert "--spec-type" not in argv(plan={"draft": Path("/d"), "draft_type": None})


def test_a_type_is_named_only_where_neither_the_engine_nor_the_user_gives_one(monkeypatch):
    more = "-md,   --model-draft FNAME\n--spec-type none,draft-mtp\n   (env: LLAMA_ARG_SPEC_TYPE)\n"
    old, new = build(more), replace(build(more), build="0.7.0 (build 11669, commit a)")

    def named(binary, detectable=True, **config):
        plan = {"draft": Path("/d"), "draft_type": "draft-mtp", "draft_detectable": detectable}
        args = argv(binary, plan=plan, **config)
        return [option[1] for option in split_options(args) if option[0] == "--spec-type"]

    assert (named(new), named(new, False), named(old)) == ([], ["draft-mtp"], ["draft-mtp"])
    assert named(old, engine_args="--spec-type ngram-mod") == ["ngram-mod"]
    monkeypatch.setenv("LLAMA_ARG_SPEC_TYPE", "ngram-mod")
    assert named(old) == []


def test_a_spec_type_that_leaves_the_draft_out_gets_a_note():
    def notes(words):
        return unused_draft(make_plan(NEW, plan={"draft": Path("/d")}, engine_args=words))

    assert "add draft-simple to its list" in notes("--spec-type ngram-mod")[0]
    assert notes("") == notes("--spec-type ngram-mod,draft-simple") == ()


def test_vulkan_is_held_to_the_grant():
    cards = [card("Vulkan0"), card("Vulkan1")]
    assert gpu.granted(make_plan(NEW, gpus=1), cards, {"CUDA_VISIBLE_DEVICES": "1"}) == cards[1:]


def test_a_profile_sets_the_batch_unless_the_user_does():
    profiles = ("low_latency", "balanced", "throughput")
    assert [value_of(argv(profile=p), "--batch-size") for p in profiles] == ["128", "512", "2048"]
    args = argv(profile="throughput", engine_args="-b 64")
    assert value_of(args, "-b", "--batch-size") == "64" and "2048" not in args


@pytest.mark.parametrize(
    "name",
    [
        "Intel(R) UHD Graphics 770 (ADL-S GT1)",
        "Intel(R) Iris(R) Xe Graphics (TGL GT2)",
        "Intel(R) Graphics (RPL-S)",
        "AMD Radeon Graphics (RADV RAPHAEL_MENDOCINO)",
        "AMD Radeon 780M (RADV PHOENIX)",
    ],
)
def test_a_processors_own_graphics_give_way_to_cards(name):
    names = (name, "AMD Radeon RX 7900 XTX (RADV NAVI31)", "Intel(R) Arc(tm) A770 Graphics (DG2)")
    listed = [Device(f"Vulkan{n}", text, GIB, GIB) for n, text in enumerate(names)]
    assert (cards := without_integrated(listed)) == listed[1:]
    assert gpu.granted(make_plan(NEW, gpus=1), cards, {"CUDA_VISIBLE_DEVICES": "0"}) == cards[:1]
    assert without_integrated(listed[:1]) == listed[:1]
