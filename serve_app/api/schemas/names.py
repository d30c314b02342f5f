"""Names a schema's definitions so that an engine can't take one for another.

An engine names a rule after its definition, with a dash for any punctuation, and the rules of its
parts by adding to that. A reference then gets whichever rule has its name. So `a_b` would get the
rule of `a-b`, or that of the property `b` in `a`.
"""

import re
from itertools import accumulate

_PUNCTUATION = re.compile(r"[^A-Za-z0-9]+")
_MOST_WORDS = 16


class RuleNames:
    def __init__(self) -> None:
        self._whole: set[str] = set()
        self._starts: set[str] = set()

    def claim(self, name: str) -> str:
        """The name itself, unless it begins as an earlier one does, word for word."""
        while True:
            words = _PUNCTUATION.split(name)
            starts = list(accumulate(f"{word}-" for word in words[:_MOST_WORDS] if word)) or ["-"]
            if starts[-1] not in self._starts and self._whole.isdisjoint(starts):
                self._whole.add(starts[-1])
                self._starts.update(starts)
                return name
            name = f"{''.join(words)}{len(self._whole)}"
