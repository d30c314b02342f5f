import itertools
import random
import re

import pytest

from serve_app.api.grammars.remainder import remainder
from serve_app.api.grammars.rules import Malformed, TooCostly


def accepts(rules, text):
    """Whether the text is a whole sentence, for a grammar that ends with a character."""
    try:
        return '""' in remainder(rules, text).partition("\n")[0][9:].split(" | ")
    except Malformed:
        return False


def expression(chance, depth=3):
    """The same language as GBNF and as a regular expression."""
    if not depth:
        atoms = [('"a"', "a"), ('"ab"', "(?:ab)"), ('("")', "(?:)"), ("[^a]", "[^a]"), (".", ".")]
        return chance.choice([*atoms, (r"[\x62-c]", "[b-c]")])
    (one, first), (other, second) = (expression(chance, chance.randrange(depth)) for _ in "12")
    repeat = chance.choice(["", "", "?", "*", "+", "{2}", "{1,2}", "{2,}", "{0}"])
    between = chance.choice(["", "|"])
    return f"({one} {between}\n {other}){repeat}", f"(?:(?:{first}{between}{second}){repeat})"


def test_what_remains_completes_exactly_the_sentences_of_the_grammar():
    chance = random.Random(1)
    texts = ["".join(text) for size in range(5) for text in itertools.product("ab", repeat=size)]
    for _ in range(60):
        rule, pattern = expression(chance)
        for text in texts:
            cut = chance.randint(0, len(text))
            try:
                whole = accepts(remainder(f'root ::= {rule} "$"', text[:cut]), text[cut:] + "$")
            except Malformed:
                whole = False
            assert whole == bool(re.fullmatch(pattern, text)), (rule, text, cut)


def test_rules_may_refer_to_each_other_and_to_the_root():
    rules = '# "lists" of [roots]\nroot ::= "(" item-s ")" # root\nitem-s ::= root* |\n "root#"\n'
    left = remainder(rules, "(()(")
    assert [accepts(left, text) for text in ("))", "root#))", ")", ")))")] == [1, 1, 0, 0]


def test_escapes_and_classes():
    rules = r'root ::= "\"\n\\é\u00e9\U0001F600" [\]a-]{3} [^"\\\x00-\x1F]'
    text = '"\n\\éé😀]-a]'
    for cut in range(len(text)):
        assert accepts(remainder(rules, text[:cut]), text[cut:])
    assert not accepts(rules, text[:-1] + "\t")


def test_repeats_are_counted_through_a_long_text():
    rules = 'root ::= "[" ([a-z]{1,9} ","){0,1500} "]"'
    left = remainder(rules, "[" + "abcdefg," * 1000 + "a")
    assert accepts(left, "," + "a," * 499 + "]")
    assert not accepts(left, "," + "a," * 500 + "]")


@pytest.mark.parametrize(
    "rules",
    ['root ::= "b"', "root ::= <think> .*", "root ::= missing", "", 'root ::= root "a" | "a"'],
)
def test_what_cannot_be_worked_out_is_refused(monkeypatch, rules):
    monkeypatch.setattr("serve_app.api.grammars.remainder._MOST_STEPS", 1000)
    with pytest.raises((Malformed, TooCostly)):
        remainder(rules, "a")
