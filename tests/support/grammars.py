"""GBNF grammars: ordinary ones, random ones, and a plain matcher to judge rewritten ones by."""

import random
import string
from bisect import bisect_right

from serve_app.api.grammars.reader import read

ORDINARY = {
    "json": r"""
root ::= object
value ::= object | array | string | number | ("true" | "false" | "null") ws
object ::=
  "{" ws (
    string ":" ws value
    ("," ws string ":" ws value)*
  )? "}" ws
array ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" (
    [^"\\\x7F\x00-\x1F] |
    "\\" (["\\bfnrt] | "u" [0-9a-fA-F]{4}) # an escape
  )* "\"" ws
number ::= "-"? ([0-9] | [1-9] [0-9]{0,15}) ("." [0-9]+)? ([eE] [-+]? [0-9] [1-9]{0,15})? ws
ws ::= | " " | "\n" [ \t]{0,20}
""",
    "arithmetic": r"""
root ::= (sum "=" ws atom "\n")+
sum ::= atom ([-+*/] atom)*
atom ::= [a-z] [a-z0-9_]* ws | [0-9]+ ws | "(" ws sum ")" ws
ws ::= [ \t\n]*
""",
    "chess": r"""
root ::= "1. " move " " move "\n" ([1-9] [0-9]? ". " move " " move "\n")+
move ::= (pawn | piece | "O-O" "-O"?) [+#]?
piece ::= [NBKQR] [a-h]? [1-8]? "x"? [a-h] [1-8]
pawn ::= ([a-h] "x")? [a-h] [1-8] ("=" [NBKQR])?
""",
    "c": r"""
root ::= (type name "(" (type name)? ")" block)*
type ::= ("int" | "float" | "char") ws
name ::= [a-zA-Z_] [a-zA-Z_0-9]*
block ::= "{" statement* "}"
statement ::= (
    type name ws "=" ws sum ";" | name ws "=" ws sum ";" | name ws "(" arguments? ")" ";" |
    "return" ws sum ";" | "while" "(" test ")" block | "if" "(" test ")" block ("else" block)? |
    "for" "(" type? name ws "=" ws sum ";" ws test ";" ws name ws "=" ws sum ")" block |
    "//" [^\n]* "\n" | "/*" ([^*] | "*" [^/])* "*/")
test ::= sum ("<=" | "<" | "==" | "!=" | ">=" | ">") sum
sum ::= product (("+" | "-") product)*
product ::= factor (("*" | "/") factor)*
factor ::= name | [0-9]+ | "-" factor | name "(" arguments? ")" | "(" ws sum ws ")"
arguments ::= sum ("," ws sum)*
ws ::= [ \t\n]+
""",
    "a dangling else": 'root ::= "if " root (" else " root)? | "x"',
    "a list": 'root ::= ("- " [^\\r\\n\\u2028]+ "\\n"){1,50}',
    "text and an ending": 'root ::= .* "END"',
    "tokens": "root ::= (<[1]> !<[2]>* <[2]>)* .*",
    "an optional part, repeated": 'root ::= ("a"?)* "b"',
}


def words(count, seed=0, letters=string.ascii_lowercase):
    rng, found = random.Random(seed), {}
    while len(found) < count:
        found["".join(rng.choices(letters, k=rng.randint(3, 9)))] = None
    return list(found)


def random_grammar(rng):
    def item(depth):
        if depth and rng.random() < 0.3:
            return f"({choice(depth - 1)})"
        return rng.choice(['"a"', '"b"', '"ab"', '"c"', "[ab]", "[^a]", ".", '""', "x", "y"])

    def repeated(text):
        return text + rng.choice([*[""] * 7, "*", "+", "?", "{2}", "{1,3}"]) * (text != '""')

    def choice(depth):
        options = (range(rng.randint(1, 3)) for _ in range(rng.randint(1, 3)))
        return " | ".join(" ".join(repeated(item(depth)) for _ in each) for each in options)

    return f'root ::= {choice(1)}\nx ::= "c" ({choice(0)}) | "a"\ny ::= "b" x? | "a"+\n'


def matcher(text):
    """A function that says whether the grammar matches a whole text."""
    grammar = read(text)

    def opened(stacks):
        seen, waiting = set(), list(stacks)
        while waiting:
            if (stack := waiting.pop()) not in seen:
                seen.add(stack)
                if stack and stack[0] < 0:
                    waiting += [option + stack[1:] for option in grammar.rules[~stack[0]]]
        return seen

    def matches(reply):
        stacks = opened([(~0,)])
        for character in reply:
            bit = 1 << bisect_right(grammar.spans, ord(character)) - 1
            stacks = opened(s[1:] for s in stacks if s and s[0] > 0 and s[0] & bit)
        return () in stacks

    return matches
