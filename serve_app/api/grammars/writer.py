"""Writes a grammar as GBNF."""

import re
from functools import cache
from itertools import groupby

from serve_app.api.grammars.rules import Alternative, Grammar, Symbol

_ONES = re.compile("1+")
_SPECIAL = re.compile(r'[\x00-\x1f"\\\ud800-\udfff]')


def write(grammar: Grammar) -> str:
    @cache
    def ranges(characters: Symbol) -> list[tuple[int, int]]:
        runs = _ONES.finditer(f"{characters:b}"[::-1])
        return [(grammar.spans[run.start()], grammar.spans[run.end()] - 1) for run in runs]

    @cache
    def single(symbol: Symbol) -> str:
        match ranges(symbol) if symbol > 0 else []:
            case [(low, high)] if low == high:
                return chr(low)
        return ""

    def other(symbol: Symbol) -> str:
        if symbol < 0:
            return _name(~symbol)
        # A reversed range matches nothing.
        spelled = ("-".join(map(_escaped, dict.fromkeys(each))) for each in ranges(symbol))
        return f"[{''.join(spelled) or 'b-a'}]"

    def sequence(option: Alternative) -> str:
        parts: list[str] = []
        for is_text, run in groupby(option, lambda symbol: bool(single(symbol))):
            written = map(single if is_text else other, run)
            parts.append(literal("".join(written)) if is_text else " ".join(written))
        return " ".join(parts) or '""'

    return "".join(
        f"{_name(number)} ::= {' | '.join(map(sequence, rule))}\n"
        for number, rule in enumerate(grammar.rules)
    )


def literal(text: str) -> str:
    return '"' + _SPECIAL.sub(lambda found: _escaped(ord(found[0])), text) + '"'


def _name(rule: int) -> str:
    return f"r{rule}" if rule else "root"


def _escaped(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\U{code:08x}"
