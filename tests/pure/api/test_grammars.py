"""A raw grammar is served as it is, in a cheaper form for the same texts, or not at all."""

import itertools
import random

import pytest

from serve_app.api.grammars.bounding import FEW_WAYS, ways_in
from serve_app.api.grammars.lookahead import Lookahead
from serve_app.api.grammars.reader import read
from serve_app.api.grammars.rules import TooCostly
from serve_app.api.grammars.sharing import shared
from serve_app.api.grammars.writer import write
from serve_app.api.parsing.fields import Fields
from serve_app.api.parsing.sampling import read_sampling
from serve_app.errors import BadRequest
from tests.support.grammars import ORDINARY, matcher, random_grammar, words

WORDS = words(3000)
HAN = [chr(0x4E00 + n) for n in range(3000)]


def served(grammar):
    return read_sampling(Fields({"grammar": grammar}))["grammar"]


def chain(rule, count, last='"a"'):
    """Rules that each use the next one, which `rule` calls N."""
    lines = [f"r{n} ::= {rule.replace('N', f'r{n + 1}')}" for n in range(count)]
    return "\n".join(["root ::= r0", *lines, f"r{count} ::= {last}"])


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_grammar_keeps_its_text(name):
    assert served(ORDINARY[name]) == ORDINARY[name]


def test_the_notation_is_read_as_an_engine_reads_it():
    text = '#\r\nroot ::=\n "\\x41\\u00e9\\"" [a-c-] ( [^\\]]\n . ){ 1, 2 } |\n x # y\nx ::= "z"+'
    replies = ['Aé"-12', 'Aé"b1234', "zz", 'Aé"d12', 'Aé"a]2', 'Aé"a123456', ""]
    assert list(map(matcher(text), replies)) == [True] * 3 + [False] * 4


COSTLY = {
    "many words": ("root ::= " + " | ".join(f'"{w}"' for w in WORDS), WORDS[7], WORDS[7] + "0"),
    "a rule for each word": (
        f"root ::= {' | '.join(f'w{w}' for w in WORDS)}\n"
        + "".join(f'w{w} ::= "{w}"\n' for w in WORDS),
        WORDS[-1],
        "a",
    ),
    "many characters": ("root ::= " + " | ".join(f'"{c}" "!"' for c in HAN), HAN[9] + "!", "a!"),
    "nested repeats": ('root ::= ([a-z]+ " "?)* "."', "ab c.", "a  b."),
    "a repeat behind a long start": ('root ::= [0-9]{900} ("-"+)+', "1" * 900 + "--", "1-"),
    "words within words": ('root ::= blank* "."\nblank ::= " " | "  "', "   .", ". "),
    "many repeats in a row": ("root ::= " + '"a"* ' * 12, "aaa", "b"),
    "a bounded repeat of one": ("root ::= ([a-z]{1,9}){1,9}", "a" * 81, "a" * 82),
    "rules that double": (chain("N | N", 60), "a", "aa"),
    "recursion that doubles": (
        'root ::= sum | atom\nsum ::= atom "+" root\natom ::= "(" root ")" | [0-9]',
        "((1+2))+3",
        "((1)",
    ),
    "recursion that doubles far down": (
        chain('N "."', 40, '"(" r0 ")" | "(" r0 "]" | "1"'),
        f"(1{'.' * 40}]{'.' * 40}",
        "(1]",
    ),
    "a set that repeats itself": (f"root ::= [{'ab' * 9000}]", "b", "c"),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_grammar_is_made_cheap(name):
    given, good, bad = COSTLY[name]
    cheap = served(given)
    assert ways_in(given) == float("inf")
    assert ways_in(cheap) <= FEW_WAYS
    assert list(map(matcher(cheap), (good, bad))) == [True, False]


REFUSED = {
    "left recursion": ('root ::= root "a" | "b"', "invalid_request", "left recursion"),
    "hidden left recursion": (
        'root ::= x root "a" | "b"\nx ::= y y\ny ::= "c"?',
        "invalid_request",
        "left recursion",
    ),
    "no such rule": ("root ::= other", "invalid_request", "the rule 'other'"),
    "no root": ('start ::= "a"', "invalid_request", "a rule named root"),
    "an open group": ('root ::= "a"\nx ::= ("b"', "invalid_request", "in line 2"),
    "an unknown escape": ('root ::= "\\d"', "invalid_request", "unknown escape"),
    "a huge bound": ('root ::= "a"{99999999999999999999999}', "too_complex", "limit is 2,000"),
    "bounds that multiply": ('root ::= "a"{1999}{1999}', "too_complex", "500,000 symbols"),
    "many bounds": ("root ::= " + '"a"{0,1999} "b" ' * 60, "too_complex", "100,000 rules"),
    "deep groups": ("root ::= " + "(" * 9999 + ")" * 9999, "too_complex", "500 deep"),
    "a large text": (f'root ::= "a" #{"x" * 2**22}', "too_complex", "4 MiB"),
    "many different ways": (
        "root ::= " + " | ".join(f'"{c}{c}"' for c in HAN),
        "too_complex",
        "1,200 ways",
    ),
    "endless ambiguity": (
        'root ::= "a" root "b" | "a" root "c" "d"* root | [ab] root [bc] root | ""',
        "too_complex",
        "ways",
    ),
    "tokens, repeated twice": ("root ::= (!<[1]>+)*", "too_complex", "too many ways"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_made_cheap_is_refused(name):
    given, code, words = REFUSED[name]
    with pytest.raises(BadRequest, match=words) as caught:
        served(given)
    assert (caught.value.code, caught.value.param) == (code, "grammar")


@pytest.mark.parametrize("through_recursion", [False, True])
def test_sharing_prefixes_keeps_a_random_grammars_texts(through_recursion, monkeypatch):
    monkeypatch.setattr("serve_app.api.grammars.sharing._STEPS", 3000)
    texts = ["".join(each) for n in range(5) for each in itertools.product("abc", repeat=n)]
    rng, compared = random.Random(0), 0
    for _ in range(60):
        grammar = read(given := random_grammar(rng))
        try:
            cheap = write(shared(grammar, Lookahead(grammar), through_recursion=through_recursion))
        except TooCostly:
            continue
        assert list(filter(matcher(cheap), texts)) == list(filter(matcher(given), texts)), given
        compared += 1
    assert compared >= 20
