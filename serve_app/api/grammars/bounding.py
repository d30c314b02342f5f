"""Gives an engine only grammars that it can match without holding up its other slots."""

import math
import time
from contextlib import suppress
from functools import lru_cache

from serve_app.api.grammars.cost import ways
from serve_app.api.grammars.lookahead import Lookahead
from serve_app.api.grammars.matcher import MOST_WAYS
from serve_app.api.grammars.reader import read
from serve_app.api.grammars.rules import Grammar, TooCostly
from serve_app.api.grammars.sharing import shared
from serve_app.api.grammars.writer import write

FEW_WAYS = 128
"""These cost an engine less than a token of a small model does."""
_RETRY_SECONDS = 2.0
_LONGEST_CACHED = 100_000


def ways_in(text: str) -> float:
    """Of the grammar as it is. Infinite if it is above any limit."""
    return _cached_ways(text) if len(text) < _LONGEST_CACHED else _ways(text)


def _ways(text: str) -> float:
    try:
        grammar = read(text)
        return ways(grammar, Lookahead(grammar))
    except TooCostly:
        return math.inf


# An agent sends the same tools at every turn.
_cached_ways = lru_cache(maxsize=256)(_ways)


# Clients send the same grammar again and again.
@lru_cache(maxsize=8)
def bounded(text: str) -> str:
    """The grammar, or a cheaper one for the same texts. Raises Malformed, or TooCostly."""
    grammar = read(text)
    lookahead = Lookahead(grammar)
    try:
        count = ways(grammar, lookahead)
    except TooCostly:
        if cheaper := _cheaper(grammar, lookahead, MOST_WAYS):
            return cheaper
        raise
    return text if count <= FEW_WAYS else _cheaper(grammar, lookahead, count - 1) or text


def _cheaper(grammar: Grammar, lookahead: Lookahead, most: int) -> str | None:
    if grammar.has_tokens:
        return None  # A token may stand for the same text as some characters.
    deadline = time.thread_time() + _RETRY_SECONDS
    for through_recursion in (True, False) if lookahead.recursive else (True,):
        current, ahead = grammar, lookahead
        with suppress(TooCostly):
            # Only the first round shows that one word of a list begins another.
            for again in (False, True):
                if again and time.thread_time() > deadline:
                    break
                text = write(shared(current, ahead, through_recursion=through_recursion))
                ahead = Lookahead(current := read(text))
                with suppress(TooCostly):
                    if ways(current, ahead) <= most:
                        return text
    return None
