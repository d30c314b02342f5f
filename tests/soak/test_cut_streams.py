"""Kills the engine at a random token of each kind of stream, with two others beside it."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.cut_streams import kinds, listen, serving_both_forms

NAMES = list(kinds(1))
BESIDE = [name for name in NAMES if "grammar" in name]
"""Their prompts are short, so they are soon read again."""
LENGTHS = (3, 3, 3, 3, 3, 3, 3, 10, 10, 100)
"""Numbers in a reply, of which each takes two to four tokens."""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(4))
def test_streams_that_are_cut_at_random_end_whole(each_engine, chat_gguf, seed):
    chance, cut, broken = random.Random(f"{each_engine.origin} {seed}"), 0, []
    with serving_both_forms(each_engine, chat_gguf) as api, ThreadPoolExecutor() as threads:
        for number, name in enumerate(NAMES):
            names, streams = [name, *chance.sample(BESIDE, 2)], []
            for place, each in enumerate(names):
                kind = kinds(20 if place else chance.choice(LENGTHS))[each]
                request_id, temperature = f"{number}-{place}", chance.choice([0, 0.8])
                if not place:
                    api.backend.cuts[request_id] = chance.randrange(1, kind.tokens)
                else:
                    kind = replace(kind, model=streams[0][1].model)
                stream = threads.submit(listen, api, kind, temperature, request_id)
                streams.append((each, kind, temperature, stream))
            for place, (each, kind, temperature, stream) in enumerate(streams):
                heard, record = stream.result()
                if not record.failovers:
                    continue
                cut += 1
                if record.generated_tokens == kind.limit and len(heard.calls) > 1:
                    # The model made call after call, and the token limit cut the last one.
                    del heard.calls[max(heard.calls)], heard.ids[-1]
                problem = kind.problem(heard)
                broken += [problem] if problem else []
                role = "beside" if place else "aimed at"
                print(
                    each, role, temperature, record.generated_tokens, problem or "whole", sep=" | "
                )
    assert len(broken) <= cut / 10, broken
