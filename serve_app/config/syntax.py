"""Turns YAML syntax errors into advice about the line at fault."""

import re

import yaml

NO_BREAK = "YAML does not take a no-break space for a space; retype the spaces on this line"
_NO_BREAK = re.compile(r"(\w+:|-)?[\xa0\u2007\u202f]")
_RESERVED_START = re.compile(r"(?:[:,-] |\[) *(?:\{[{%]|[*@%`])")


def has_no_break_space(text: str) -> bool:
    """Whether it has a no-break space as indentation, or after its key or dash."""
    return bool(_NO_BREAK.match(text.lstrip(" -")))


def explain(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    """The number of the line at fault, and what is wrong with it."""
    lines = text.split("\n")
    last = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    if "\t" in lines[last]:
        return last + 1, "YAML does not allow a tab here; use spaces"
    # YAML reads on past a no-break space, and fails a line or more later.
    first = error.context_mark.line if error.context_mark else max(last - 1, 0)
    for number in range(first, last + 1):
        if has_no_break_space(lines[number]):
            return number + 1, NO_BREAK
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if _RESERVED_START.search(lines[last]):
        problem += "; if the value is text, put it in quotes"
    return last + 1, problem
