import random

import pytest

from serve_app.config.model import ModelConfig
from serve_app.engine.sizing.context import CONTEXTS, Limits, choose, longest
from serve_app.errors import ConfigError, EngineError

K = 1024


def limits(share, node=0):
    """A token takes one byte, and the prompt cache as much as a slot."""
    return Limits(
        lambda context, slots: context * (slots + 1) - share,
        lambda context, slots: context * slots - share,
        lambda context, slots: context * slots - node,
    )


@pytest.mark.parametrize(
    ("trained", "slots", "share", "node", "expected"),
    [
        (256 * K, range(1, 5), 2000 * K, 0, (256 * K, 4)),
        (256 * K, range(1, 5), 200 * K, 0, (40 * K, 4)),
        (256 * K, range(1, 5), 159 * K, 0, (39 * K, 3)),
        (256 * K, range(1, 5), 70 * K, 0, (35 * K, 1)),
        (256 * K, range(1, 5), 50 * K, 0, (32 * K, 1)),
        (256 * K, range(1, 5), 20 * K, 0, (20 * K, 1)),
        (256 * K, range(4, 5), 70 * K, 0, (17 * K, 4)),
        (256 * K, range(1, 5), 3 * K, 99 * K, (32 * K, 1)),
        (256 * K, range(1, 5), 3 * K, 9 * K, (9 * K, 1)),
        (256 * K, range(1, 5), 0, 0, (4 * K, 1)),
        (8 * K, range(1, 5), 25 * K, 0, (8 * K, 2)),
        (512, range(1, 5), 9 * K, 0, (512, 4)),
    ],
)
def test_slots_go_first_then_the_cache_then_context(trained, slots, share, node, expected):
    assert choose(trained, CONTEXTS["generate"], slots, limits(share, node)) == expected


def test_the_search_finds_the_longest_in_few_measures():
    dice, counts = random.Random(0), []
    for _ in range(200):
        window, room, asked = dice.randrange(8 * K), dice.randrange(2**20), []

        def excess(context, slots, window=window, room=room, asked=asked):
            asked.append(context)
            return 3 * context + 15 * min(context, window) - room

        found, measures = longest(excess, 1, 4 * K, 256 * K), len(asked)
        fitting = [n for n in range(4 * K, 257 * K, K) if excess(n, 1) <= 0]
        assert found == max(fitting, default=None)
        counts.append(measures)
    assert max(counts) <= 10 and sum(counts) / len(counts) < 5


def test_a_context_that_the_engine_cannot_build_does_not_fit():
    def excess(context, slots):
        if context > 50 * K:
            raise EngineError("llama-fit-params was ended by signal 6")
        return context - 99 * K

    assert longest(excess, 1, 4 * K, 256 * K) == 50 * K


@pytest.mark.parametrize(("given", "read"), [("auto", "auto"), (" Auto", "auto"), ("32k", 32768)])
def test_context_is_auto_or_tokens(given, read):
    assert ModelConfig.parse({"source": "a/b", "context": given}).context == read


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"context": "max"}, "^context: write `auto`, or a number"),
        ({"context": 3}, "^context: should be greater than or equal to 16$"),
        ({"context": "auto", "total_context": 0}, "not both"),
    ],
)
def test_a_wrong_context_is_explained(args, message):
    with pytest.raises(ConfigError, match=message):
        ModelConfig.parse({"source": "a/b"} | args)
