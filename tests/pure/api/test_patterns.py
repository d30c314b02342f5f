"""Patterns are read as Python's `re` reads them, apart from JavaScript's own forms."""

import itertools
import json
import random
import re

import pytest

from serve_app.api.schemas.fitting import Fitter
from serve_app.api.schemas.patterns import is_exact, spelled_out

VALUES = ["".join(cs) for n in range(4) for cs in itertools.product('ab1- "\né', repeat=n)]
ATOMS = [
    *'aab1- "é.',
    *(r"\d", r"\W", r"\s", r"\n", r"\-", r"\x61", r"\u00e9", r"\142", r"\N{DIGIT ONE}"),
    *("[ab]", "[^a]", "[]a]", "[1-a]", "[a-]", r"[^\w ]", r"[\b\61]"),
]
QUANTIFIERS = [*[""] * 8, "*", "+", "?", "+?", "{0}", "{2}", "{,2}", "{1,2}?", "{2,}", "(?#)?"]


def random_pattern(rng, depth, start=("",), end=("",)):
    def item():
        if depth and rng.random() < 0.3:
            opening = rng.choice(["(", "(?:", f"(?P<g{rng.getrandbits(40)}>"])
            return f"{opening}{random_pattern(rng, depth - 1)})"
        return rng.choice(ATOMS)

    def sequence(longest):
        return "".join(item() + rng.choice(QUANTIFIERS) for _ in range(rng.randint(0, longest)))

    prefix = rng.choice(["", "a", r"\d-"])
    branches = range(rng.randint(1, 3))
    return "|".join(rng.choice(start) + prefix + sequence(2) + rng.choice(end) for _ in branches)


def test_a_random_pattern_accepts_the_same_strings_as_in_python():
    rng = random.Random(0)
    written = [json.dumps(value, ensure_ascii=False)[1:-1] for value in VALUES]
    for _ in range(400):
        pattern = random_pattern(rng, 1, ("^", r"\A", ""), ("$", r"\Z", ""))
        expected = re.compile(pattern.replace("$", r"\Z"), re.ASCII)
        spelling = re.compile(spelled_out(pattern))
        for value, text in zip(VALUES, written, strict=True):
            assert bool(spelling.fullmatch(text)) == bool(expected.search(value)), (pattern, value)


@pytest.mark.parametrize(
    ("pattern", "plain"),
    [
        ("(?x) ^ a + [ ] \\# (?-x: ) # a comment\n b $", "^a+[ ]# b$"),
        ("(?i)^a(?s:b)(?x: c ) $", "^abc $"),
        ("^a{}b{1,x}$", r"^a\{\}b\{1,x\}$"),
        (r"^(?!.*(.)\1)(?=a++(?>b)(?(1)c|d))(?<!(?P<n>a)(?P=n))a$", "^a$"),
        (r"^[a[^][(?<n>][\\d-f]$", r"^[\^\[a][n<>?(][def\\]$"),
    ],
)
def test_less_common_syntax_is_read(pattern, plain):
    assert spelled_out(pattern) == spelled_out(plain) is not None


def test_branches_are_merged_so_that_an_engine_has_fewer_to_follow():
    assert spelled_out(r"^(?:ab|ac|a\d)$") == "^[a][0-9b-c]$"
    assert spelled_out("^(?:abc|ab)$") == "^[a][b]([c])?$"
    assert spelled_out("^a$|^a$") == "^[a]$"


@pytest.mark.parametrize(
    "pattern",
    [
        *("a)", "[a", "[]", "[b-a]", "*", "^*", "a**", "a{2}{3}", "a{3,2}", "(?", "(?#", "a(?i)"),
        *("\\", r"\q", r"\x1", r"\400", r"[\8]", r"\u{110000}", r"\N{NO SUCH NAME}", "(?<>a)"),
        *("a++", "(?>a)", "(?P<n>a)(?P=n)", "(a)(?(1)b)", r"a|(b)\1"),
    ],
)
def test_a_malformed_or_unsupported_pattern_is_refused(pattern):
    assert spelled_out(pattern) is None


@pytest.mark.parametrize(("depth", "lost"), [(100, False), (101, True)])
def test_nesting_is_limited_before_the_stack_runs_out(depth, lost):
    schema = {"pattern": "(a|" * depth + ")*" * depth}
    for _ in range(126):
        schema = {"items": schema}
    assert bool(Fitter().fit(schema).report.lost) == lost


@pytest.mark.parametrize(
    ("pattern", "lengths", "exact"),
    [
        (r"^\d{2}-\w+$", (), True),
        (r"^[a-z]+$", (2, 5), True),
        (r"^a|bc$", (1,), True),
        (r"^(a|bc)$", (0, 2), True),
        (r"^(a|bc)$", (2,), False),
        (r"^a", (0, 5), False),
        (r"^(?!b)\w$", (), False),
        (r"^a\b.$", (), False),
        (r"^a{2,9000}$", (), False),
    ],
)
def test_a_spelling_is_known_to_be_exact_or_not(pattern, lengths, exact):
    assert is_exact(pattern, *lengths) == exact
