"""Rewrites a string's rules. An engine follows only one: a pattern, a format, or the lengths."""

from functools import cache

from serve_app.api.body import Json
from serve_app.api.schemas.automata import Automata, State
from serve_app.api.schemas.characters import spell_set
from serve_app.api.schemas.gbnf import FORMATS
from serve_app.api.schemas.keywords import STATES
from serve_app.api.schemas.nodes import UNBOUNDED
from serve_app.api.schemas.patterns import in_blocks, is_exact, nests_repeats, spelled_out
from serve_app.api.schemas.references import follow
from serve_app.api.schemas.report import Report

MOST_COUNTED = 1999
"""The most characters that an engine counts by itself."""
_STRING_RULES = ("pattern", "minLength", "maxLength")
_MOST_ELIMINATED = 48
_SHORT, _LONGEST_SPELLING = 300, 10_000
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[A-Za-z0-9]+((-+|\.)[A-Za-z0-9]+)*"
_FORMAT_PATTERNS = {
    "email": rf"^[\w+-]+(\.[\w+-]+)*@{_HOST}\.[A-Za-z]{{2,}}$",
    "hostname": f"^{_HOST}$",
    "ipv4": rf"^{_BYTE}(\.{_BYTE}){{3}}$",
}
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{3}})?(Z|[+-]{_MINUTE})"
_TIME_PATTERNS = {"time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
"""The engine's own forms of these formats, as patterns, which can be held to a length."""


class Strings:
    """One request's strings share the limits on patterns."""

    def __init__(self) -> None:
        self._characters = 50_000
        self._automata = Automata()
        self._known: dict[tuple[str, int, int, bool], Json | None] = {}

    def fit(self, schema: Json, report: Report) -> None:
        shortest, longest = int(schema.get("minLength", 0)), UNBOUNDED
        longest = min(int(schema.get("maxLength", longest)), longest)
        form, is_long = schema.get("format", ""), MOST_COUNTED < longest < UNBOUNDED
        if form in _TIME_PATTERNS and report.guaranteed:
            least, most = FORMATS[form]
            if least < shortest <= most or least <= longest < most:
                schema.setdefault("pattern", _TIME_PATTERNS[form])
        if "pattern" in schema:
            self._fit_pattern(schema, report, shortest, longest)
        elif form in FORMATS:
            if FORMATS[form][0] < shortest:
                report.note("minLength", shortest)
            if FORMATS[form][1] > longest:
                report.note("maxLength", longest)
        elif form in _FORMAT_PATTERNS and not (report.shown or shortest or longest < UNBOUNDED):
            schema["pattern"] = _format_pattern(form)
        elif is_long and report.guaranteed:
            schema["pattern"] = in_blocks(r"^[\s\S]*$", shortest, longest)
        if is_long and "pattern" not in schema and form not in FORMATS:
            report.note("maxLength", longest)
        if schema.get("maxLength", 0) > MOST_COUNTED:
            report.describe(schema, "maxLength", schema.pop("maxLength"))

    def _fit_pattern(self, schema: Json, report: Report, shortest: int, longest: int) -> None:
        pattern, lengths = schema["pattern"], (shortest, longest)
        if report.shown and not report.strict:
            report.drop(schema, "pattern")
            return
        self._characters -= len(pattern) + 10
        if self._characters < 0 or not (spelling := spelled_out(pattern, *lengths)):
            report.lose(schema, "pattern")
            return
        report.describe(schema, "pattern", pattern)
        schema["pattern"], exact = spelling, is_exact(pattern, *lengths)
        # Drover can't rewrite an ambiguous grammar if it is that of a tool that the model chooses.
        if not report.enforced or (exact and not (report.shown and nests_repeats(pattern))):
            return
        # Outside `strict`, a rule is not worth a grammar that leaves no room for reasoning.
        key = pattern, shortest, longest, report.strict and not report.shown
        if key not in self._known:
            self._known[key] = self._exactly(*key)
        better = self._known[key]
        if not exact and not better:
            (report.note if better is None else report.leave_to_check)("pattern", pattern)
        # The model has to read a tool's pattern, so an exact one may grow only a little.
        elif better and not (exact and len(better["pattern"]) > 2 * len(spelling) + _SHORT):
            schema |= better

    def _exactly(self, pattern: str, shortest: int, longest: int, own_grammar: bool) -> Json | None:
        """The rules that hold it: none if they need a grammar of Drover's own that it can't have.

        None if no grammar could hold it.
        """
        if spelling := in_blocks(pattern, shortest, longest):
            return {"pattern": spelling}
        try:
            states = self._automata.of(pattern, shortest, longest, few=not own_grammar)
            spelling = self._as_pattern(states) if states else None
        except (ValueError, RecursionError):
            return None
        if spelling:
            return {"pattern": spelling}
        return {STATES: _as_rules(states)} if states and own_grammar else {}

    def _as_pattern(self, states: list[State]) -> str | None:
        """Takes out one state after another, and joins the paths that led through it."""
        if len(states) > _MOST_ELIMINATED:
            return None
        start, end = -1, -2
        paths = {start: {0: ""}} | {
            place: {to: spell_set(ranges) for ranges, to in state.moves}
            | ({end: ""} if state.accepts else {})
            for place, state in enumerate(states)
        }

        def growth(place: int) -> int:
            arriving = [each[place] for each in paths.values() if place in each]
            leaving = list(paths[place].values())
            return len("".join(arriving * (len(leaving) - 1) + leaving * (len(arriving) - 1)))

        while len(paths) > 1:
            self._automata.spend(len(paths) ** 2 // 8)
            leaving = paths.pop(place := min(sorted(paths.keys() - {start}), key=growth))
            loop = f"({leaving.pop(place)}){{0,}}" if place in leaving else ""
            for each in paths.values():
                if (before := each.pop(place, None)) is not None:
                    for to, after in leaving.items():
                        text = before + loop + after
                        each[to] = f"({each[to]}|{text})" if to in each else text
                        if len(each[to]) > _LONGEST_SPELLING:
                            return None
        return f"^{paths[start][end]}$"


def has_string_rules(parameters: Json) -> bool:
    """Whether one of a fitted tool's own parameters may be a string that has to meet a rule."""
    waiting, seen = list(parameters.get("properties", {}).values()), set()
    while waiting:
        if not isinstance(rule := waiting.pop(), dict):
            continue
        if (pointer := rule.get("$ref")) and pointer not in seen:
            seen.add(pointer)
            waiting.append(follow(parameters, pointer.split("/")[1:]))
        waiting += rule.get("anyOf", ())
        values = [rule.get("const"), *rule.get("enum", ())]
        if any(isinstance(value, str) for value in values) or rule.keys() & _STRING_RULES:
            return True
    return False


def _as_rules(states: list[State]) -> str:
    """GBNF, in which `@` stands for the start of these rules' names."""
    lines = []
    for place, state in enumerate(states):
        options = ['""'] * state.accepts + [f"{spell_set(on)} @{to}" for on, to in state.moves]
        lines.append(f"@{place} ::= {' | '.join(options)}")
    return "\n".join(lines)


@cache
def _format_pattern(form: str) -> str | None:
    return spelled_out(_FORMAT_PATTERNS[form])
