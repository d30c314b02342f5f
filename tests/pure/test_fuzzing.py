"""The fuzzer finds each kind of fault, and says how to repeat it."""

import json
import re

import pytest

from tests.support.fuzzing import fuzz, mutate_bytes, mutate_json, mutate_text


@pytest.fixture(autouse=True)
def quick_run(monkeypatch):
    monkeypatch.delenv("FUZZ_CASES", raising=False)
    monkeypatch.delenv("FUZZ_SEED", raising=False)


@pytest.mark.parametrize(
    ("parse", "fault"),
    [
        (lambda text: re.match("(a*)*b", text), "cap on CPU time"),
        (lambda text: b"x" * (100 << 20), "more than 50 MiB"),
        (lambda text: {}[text], "KeyError"),
    ],
)
def test_a_fault_names_its_seed_and_input(parse, fault):
    cpu_s = 0.2 if "CPU" in fault else 10
    with pytest.raises(AssertionError, match=f"(?s)FUZZ_SEED=0 .*input: 'a{{80}}'.*{fault}"):
        fuzz(parse, lambda rng: "a" * 80, clear=ValueError, cases=1, cpu_s=cpu_s, memory_mib=50)


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: mutate_bytes(rng, b'{"a": "some words of text"}'),
        lambda rng: mutate_text(rng, '{"a": "some words of text"}'),
    ],
)
def test_mutated_input_is_sometimes_valid_and_sometimes_not(make):
    outcome = fuzz(json.loads, make, clear=(ValueError, RecursionError), cases=100)
    assert outcome.accepted and outcome.refused and sum(outcome) == 100


def test_mutated_json_is_json_and_leaves_the_sample_alone():
    sample = {"a": ["b", {"c": 1}]}

    def parse(value):
        json.dumps(value)
        assert sample == {"a": ["b", {"c": 1}]}

    assert fuzz(parse, lambda rng: mutate_json(rng, sample), cases=200) == (200, 0)
