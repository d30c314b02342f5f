"""Names found in the syntax of the whole package, whichever file holds them."""

import ast
import itertools
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import serve_app

_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*[A-Z0-9]")
_FAMILIES = re.compile(r"(DROVER|HF|HUGGINGFACE|LANGSEARCH|LLAMA|MODEL|OMP|RUNPOD|SPACE)_")
_ENVIRONMENT = re.compile(r"\b(environ|getenv|[vV]ariables?|listed)\b")
_METRICS = {
    "Counter": ("counter", "_total"),
    "Gauge": ("gauge", ""),
    "Histogram": ("histogram", ""),
}


@cache
def _nodes():
    nodes = []
    for path in sorted(Path(serve_app.__file__).parent.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            nodes.append(node)
            for child in ast.iter_child_nodes(node):
                child.parent = node
    return nodes


def _all(*kinds):
    return [node for node in _nodes() if isinstance(node, kinds)]


def _name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _bindings(statement):
    """Each target that it binds, with an expression that the target takes."""
    if isinstance(statement, ast.Assign):
        pairs = [(target, statement.value) for target in statement.targets]
    elif isinstance(statement, ast.AnnAssign) and statement.value:
        pairs = [(statement.target, statement.value)]
    elif isinstance(statement, ast.For | ast.comprehension):
        pairs = [(statement.target, item) for item in getattr(statement.iter, "elts", ())]
    else:
        pairs = []
    for target, value in pairs:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            yield from zip(target.elts, value.elts, strict=False)
        else:
            yield target, value


@cache
def _constants():
    found = defaultdict(list)
    for statement in _all(ast.Assign, ast.AnnAssign):
        for target, value in _bindings(statement):
            if (_name(target) or "").isupper():
                found[_name(target)].append(value)
    return found


def _meanings(node):
    """What a name is bound to in the nearest scope, or else as a constant of any module."""
    scope = node
    while isinstance(node, ast.Name) and (scope := getattr(scope, "parent", None)):
        statements = [scope, *ast.iter_child_nodes(scope)]
        bound = [v for s in statements for target, v in _bindings(s) if _name(target) == node.id]
        if bound := [value for value in bound if node not in ast.walk(value)]:
            return bound
    return _constants().get(_name(node), [])


def _strings(node):
    """The strings that an expression may be or, if it is a tuple or list, hold."""
    match node:
        case ast.Constant(value=str(text)):
            return [text]
        case ast.Constant(value=bytes(data)):
            return [data.decode("latin-1")]
        case ast.Name() | ast.Attribute():
            parts = _meanings(node)
        case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.BoolOp(values=parts):
            pass
        case ast.IfExp():
            parts = [node.body, node.orelse]
        case ast.FormattedValue():
            parts = [node.value]
        case ast.JoinedStr():
            return ["".join(pieces) for pieces in itertools.product(*map(_strings, node.values))]
        case _:
            parts = []
    return [text for part in parts for text in _strings(part)]


@cache
def strings():
    return {text for node in _all(ast.Constant, ast.JoinedStr) for text in _strings(node)}


def variables():
    """Those with a known prefix, and any other that is looked up in the environment."""
    found = set(filter(_FAMILIES.match, strings()))
    for node in _all(ast.Call, ast.Compare, ast.Subscript):
        match node:
            case ast.Call(args=[ast.Name(id="variables") as holder, name, *_]):
                pass
            case ast.Call(func=holder, args=[name, *_]):
                pass
            case ast.Compare(left=name, ops=[ast.In() | ast.NotIn()], comparators=[holder]):
                pass
            case ast.Subscript(value=holder, slice=name):
                pass
            case _:
                continue
        names = list(filter(_VARIABLE.fullmatch, _strings(name)))
        if names and _ENVIRONMENT.search(ast.unparse(holder)):
            found.update(names)
    return set(filter(_VARIABLE.fullmatch, found))


def error_codes():
    """Whatever is assigned to `code`, or passed for a parameter of that name."""
    values = [node.value for node in _all(ast.keyword) if node.arg == "code"]
    for statement in _all(ast.Assign, ast.AnnAssign):
        values += [value for target, value in _bindings(statement) if _name(target) == "code"]
    places = defaultdict(list)
    for function in _all(ast.FunctionDef, ast.AsyncFunctionDef):
        names = [argument.arg for argument in function.args.args if argument.arg != "self"]
        if "code" in names:
            places[function.name].append(names.index("code"))
    for call in _all(ast.Call):
        values += [call.args[n] for n in places[_name(call.func)] if n < len(call.args)]
    return {text for value in values for text in _strings(value) if text}


def metrics():
    """Each metric and each of its labels, under the name that Ray's exporter gives it."""
    for call in _all(ast.Call):
        if _name(call.func) in _METRICS and call.args:
            kind, suffix = _METRICS[_name(call.func)]
            given = [k.value for k in call.keywords if k.arg == "tag_keys"]
            labels = given or call.args[3 if kind == "histogram" else 2 :]
            for name in _strings(call.args[0]):
                yield f"ray_{name}{suffix} is a {kind}"
                for label in _strings(ast.Tuple(labels)):
                    yield f"ray_{name}{suffix} label {label}"
