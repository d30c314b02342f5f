import itertools
import random
from dataclasses import replace
from pathlib import Path

import pytest

from serve_app.config.model import ModelConfig
from serve_app.engine.build.binary import Binary, Device, parse_flags
from serve_app.engine.multinode.group import check_group, group_flags
from serve_app.engine.multinode.layer_split import (
    DeviceMemory,
    block_sizes,
    divide,
    free_memory,
    split,
)
from serve_app.engine.options.plan import Footprint
from serve_app.errors import ConfigError, EngineError
from tests.support.engines import make_plan

GIB = 2**30
HELP = """--rpc SERVERS
-dev, --device LIST
-sm, --split-mode MODE
-ts, --tensor-split LIST
-ngl, --n-gpu-layers N
--no-mmap
--device-draft LIST
--no-mmproj-offload
"""
BINARY = Binary(Path("/bin/llama-server"), "test", "1", parse_flags(HELP), HELP)


def model(tensors=None, **config):
    """Ten layers of 1 GiB with their KV cache, and 1 GiB each of embeddings and output."""
    sizes = {f"blk.{n}.{part}": GIB // 4 for n in range(10) for part in "ab"}
    sizes |= tensors or {"token_embd.weight": GIB, "output.weight": GIB}
    fields = {
        "tensors": sizes,
        "weights_bytes": sum(sizes.values()),
        "footprint": Footprint(kv_cache=5 * GIB),
    }
    config = {"nodes": 3, "trusted_network": True, "prompt_cache": 0} | config
    return make_plan(BINARY, plan=fields | {"layers": 10}, **config)


def ram(*gibs):
    return [DeviceMemory(f"10.0.0.{n}", "CPU", int(gib * GIB)) for n, gib in enumerate(gibs, 1)]


@pytest.mark.parametrize(
    ("blocks", "sizes", "counts"),
    [
        ([1] * 12, [100, 100, 100], (4, 4, 4)),
        ([1] * 12, [100, 200, 300], (2, 4, 6)),
        ([1] * 12, [10_000, 5, 5], (10, 1, 1)),
        ([1, 1, 1, 1, 4], [50, 50], (4, 1)),
        ([2] * 4, [1, 8], (0, 4)),
        ([2] * 4, [3, 5], None),
        ([1], [-1, 9], None),
    ],
)
def test_blocks_follow_memory(blocks, sizes, counts):
    assert divide(blocks, sizes) == counts


def test_a_division_is_found_whenever_there_is_one():
    chance, found = random.Random(1), 0
    for _ in range(300):
        blocks, sizes = chance.choices(range(1, 9), k=6), chance.choices(range(20), k=3)
        fitting = {
            (a, b - a, 6 - b)
            for a, b in itertools.combinations_with_replacement(range(7), 2)
            if all(
                sum(part) <= size
                for part, size in zip((blocks[:a], blocks[a:b], blocks[b:]), sizes, strict=True)
            )
        }
        assert divide(blocks, sizes) in (fitting or {None})
        found += bool(fitting)
    assert 50 < found < 250


def test_the_first_node_keeps_embeddings_prompt_cache_and_its_share():
    first, *others = ram(7, 4, 4)
    assert split(model(prompt_cache="3Gi"), [first], others) == ([3], [4, 4])


def test_tied_embeddings_count_twice_and_a_projector_stays():
    blocks, fixed = block_sizes(model({"token_embd.weight": GIB, "v.blk.0.a": 7}))
    assert (blocks, fixed) == ([GIB] * 11, GIB + 7)


def test_a_model_that_does_not_fit_gets_the_figures():
    first, *others = ram(4, 4, 3.5)
    figures = r"needs 12.0 GiB.*5.0 GiB of KV.*11.5 GiB: 4.0 GiB on 10.0.0.1.*3.5 GiB on 10.0.0.3"
    with pytest.raises(EngineError, match=figures):
        split(model(), [first], others)


def test_gpus_offer_their_share_and_the_local_one_takes_the_output():
    plan = replace(model(gpus=0.5, nodes=2), draft=Path("d.gguf"))
    own = free_memory("a", plan, [Device("CUDA0", "", 8 * GIB, 8 * GIB)])
    other = free_memory("b", plan, [Device("CUDA0", "", 24 * GIB, 9 * GIB)])
    assert [memory.size >> 20 for memory in own + other] == [4096 - 640, 9216 - 640]
    assert split(plan, own, other) == ([3], [8])
    assert " ".join(group_flags(plan, ["b:1"], [8], {"CUDA0": 3})) == (
        "--rpc b:1 --device RPC0,CUDA0 --split-mode layer --tensor-split 8,3 --n-gpu-layers 11 "
        "--no-mmap --device-draft CUDA0"
    )


@pytest.mark.parametrize("args", ["-ngl 3", "--device none", "-sm tensor", "--tensor_split=1,2"])
def test_flags_that_would_undo_the_division_are_refused(args):
    with pytest.raises(ConfigError, match="not allowed with `nodes`"):
        check_group(BINARY, model(engine_args=args).config)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"nodes": 2}, "trusted_network: .*no authentication"),
        ({"nodes": 2, "trusted_network": False}, "trusted_network: "),
        ({"nodes": 0}, "nodes: "),
        ({"nodes": 16, "trusted_network": True}, "nodes: .*at most 15"),
        ({"nodes": 4, "gpus": 4, "trusted_network": True}, "nodes: .*at most 15"),
    ],
)
def test_nodes_need_an_acknowledgement_and_have_limits(args, words):
    with pytest.raises(ConfigError, match=words):
        ModelConfig.parse({"source": "a/b"} | args)
