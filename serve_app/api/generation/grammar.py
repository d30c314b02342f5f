"""What is left of a GBNF grammar after some text. An engine always begins a grammar at its root."""

import re
from dataclasses import dataclass

_CHARACTER = r"\\x\w{2}|\\u\w{4}|\\U\w{8}|\\.|."
_WORD = re.compile(
    r'#[^\r\n]*|"(?:[^"\\]++|\\.)*+"|\[(?:[^\]\\]++|\\.)*+\]|\{[^}]*+\}|[\w-]++|::=|\S', re.DOTALL
)
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_BOUNDS = {"?": "{0,1}", "*": "{0,}", "+": "{1,}"}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_MOST_STEPS = 2_000_000
"""A few seconds' work, at which an ambiguous grammar is given up."""

_Stack = tuple[str, ...]
"""The items that have yet to match, as GBNF."""


@dataclass(frozen=True, slots=True)
class _Characters:
    ranges: list[tuple[int, int]]
    negated: bool = False

    def match(self, character: str) -> bool:
        return any(low <= ord(character) <= high for low, high in self.ranges) != self.negated


@dataclass(frozen=True, slots=True)
class _Repeat:
    item: str
    least: int
    most: int | None


def remainder(grammar: str, text: str) -> str:
    """The grammar of all that may follow `text`. Raises ValueError if that can't be worked out."""
    try:
        parsed = _Grammar(grammar)
        stacks = parsed.after(text)
    except (LookupError, RecursionError) as error:
        raise ValueError(f"the grammar can't be read at {error}") from None
    return "\n".join([f"root ::= {_written(sorted(stacks))}", *parsed.rules])


class _Grammar:
    def __init__(self, grammar: str) -> None:
        self.rules: list[str] = []
        self._items: dict[str, _Characters | _Repeat | list[_Stack]] = {".": _Characters([], True)}
        self._steps = 0
        words = [word for word in _WORD.findall(grammar) if not word.startswith("#")]
        self._root = "root"
        """Another name for it, since the rest of the reply needs a root of its own."""
        while self._root in words:
            self._root += "-0"
        self._words = [self._root if word == "root" else word for word in words][::-1]
        while self._words:
            name, _ = self._words.pop(), self._words.pop()
            self._items[name] = alternatives = self._alternatives()
            self.rules.append(f"{name} ::= {_written(alternatives)}")

    def after(self, text: str) -> frozenset[_Stack]:
        stacks: frozenset[_Stack] = frozenset({(self._root,)})
        # Inside a string, nearly every character leads back to the same state.
        known: dict[tuple[frozenset[_Stack], str], frozenset[_Stack]] = {}
        for character in text:
            if (stacks, character) not in known:
                known[stacks, character] = self._step(stacks, character)
            if not (stacks := known[stacks, character]):
                raise ValueError("the text does not follow the grammar")
        return stacks

    def _step(self, stacks: frozenset[_Stack], character: str) -> frozenset[_Stack]:
        seen, waiting, after = set(), list(stacks), set()
        while waiting:
            if not (stack := waiting.pop()) or stack in seen:
                continue
            seen.add(stack)
            self._steps += 1 + len(stack) // 16
            if self._steps > _MOST_STEPS:
                raise ValueError("the grammar is too ambiguous")
            item, rest = self._items[stack[0]], stack[1:]
            if isinstance(item, list):
                waiting += [alternative + rest for alternative in item]
            elif isinstance(item, _Repeat):
                if not item.least:
                    waiting.append(rest)
                if item.most != 0:
                    most = item.most and item.most - 1
                    more = [self._repeat(item.item, max(0, item.least - 1), most)] * (most != 0)
                    waiting.append((item.item, *more, *rest))
            elif item.match(character):
                after.add(rest)
        return frozenset(after)

    def _alternatives(self) -> list[_Stack]:
        """Reads up to the end of a group, or the start of the next rule."""
        words = self._words
        alternatives: list[list[str]] = [[]]
        while words and words[-2:-1] != ["::="] and (word := words.pop()) != ")":
            if word == "|":
                alternatives.append([])
            elif (bounds := _BOUNDS.get(word, word)).startswith("{"):
                least, comma, most = "".join(bounds[1:-1].split()).partition(",")
                limit = int(most or least) if most or not comma else None
                alternatives[-1].append(self._repeat(alternatives[-1].pop(), int(least), limit))
            else:
                alternatives[-1].append(self._item(word))
        return [tuple(items) for items in alternatives]

    def _item(self, word: str) -> str:
        if word == "(":
            return self._group(self._alternatives())
        if word in ("<", "!"):
            raise ValueError("the grammar names tokens, which text does not show")
        if word.startswith('"'):
            characters = re.findall(_CHARACTER, word[1:-1], re.DOTALL)
            for character in characters:
                self._items[f'"{character}"'] = _Characters([(_code(character), _code(character))])
            if len(characters) != 1:
                self._items[word] = [tuple(f'"{character}"' for character in characters)]
        elif word.startswith("["):
            pairs = _RANGE.findall(word[1:-1].removeprefix("^"))
            ranges = [(_code(low), _code(high or low)) for low, high in pairs]
            self._items[word] = _Characters(ranges, word.startswith("[^"))
        return word

    def _group(self, alternatives: list[_Stack]) -> str:
        self._items[written := f"({_written(alternatives)})"] = alternatives
        return written

    def _repeat(self, item: str, least: int, most: int | None) -> str:
        written = f"{item}{{{least},{'' if most is None else most}}}"
        self._items[written] = _Repeat(item, least, most)
        return written


def _written(alternatives: list[_Stack]) -> str:
    return " | ".join(" ".join(items) or '""' for items in alternatives)


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return ord(_ESCAPES.get(character[1:], character[-1]))
