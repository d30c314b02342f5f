"""A Responses request's tools, as the flat list of functions that a chat template takes."""

from dataclasses import dataclass, replace

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocols.openai import custom_tools

SEARCH = "tool_search"
_CALLABLE = ("function", "custom")


@dataclass(frozen=True, slots=True)
class Tool:
    kind: str
    """`function`, `custom` or SEARCH."""
    name: str
    namespace: str = ""
    function: Json | None = None
    deferred: bool = False


def function_name(name: str, namespace: str) -> str:
    """The name that the model sees. Models learnt OpenAI's default namespace with no prefix."""
    return name if namespace in ("", "functions") else f"{namespace.removesuffix('__')}__{name}"


class Tools:
    """It grows as the input's items load more."""

    def __init__(self, fields: Fields, most: int) -> None:
        self._most = most
        self._by_name: dict[str, Tool] = {}
        self._declared: dict[str, Tool] = {}
        """Those that were removed too, since an update may bring one back by its name."""
        self.repeated = self.add(fields, "tools")
        """The request's own, for the response."""

    def add(self, holder: Fields, name: str, *, loaded: bool = False) -> list[Json]:
        added = (self._add(tool, "", "", loaded) for tool in holder.children(name, self._most))
        return [tool for tool in added if tool]

    def update(self, change: Fields) -> None:
        if "replace" in change:
            self._by_name.clear()
        for gone in change.children("remove", self._most):
            for name in self._referred(gone):
                self._by_name.pop(name, None)
        for entry in (each for n in ("replace", "add") for each in change.children(n, self._most)):
            if "reference" not in entry:
                self._add(entry.child("definition"), "", "", False)
            for name in self._referred(entry.child("reference")):
                self._by_name[name] = replace(self._declared[name], deferred=False)

    def _referred(self, reference: Fields) -> list[str]:
        name = reference.text("name", SEARCH if reference.get("type") == SEARCH else "")
        if reference.get("type") == "namespace":
            return [key for key, tool in self._declared.items() if tool.namespace == name]
        return list({function_name(name, reference.text("namespace"))} & self._declared.keys())

    def called(self, name: str) -> Tool:
        return self._by_name.get(name) or Tool("function", name)

    def as_chat(self, fields: Fields) -> Json:
        choice, named = self._choice(fields)
        # With no search that the client runs, a deferred tool could never be found.
        hides = self.called(SEARCH).kind == SEARCH
        tools = [
            {"function": tool.function}
            for name, tool in self._by_name.items()
            if not (hides and tool.deferred) or name in named
        ]
        return {"tools": tools, "tool_choice": choice}

    def _add(self, tool: Fields, namespace: str, preface: str, loaded: bool) -> Json | None:
        kind = tool.text("type", None)
        if kind == "namespace" and not namespace:
            if not (name := tool.text("name", None)):
                raise tool.bad("name", "must not be empty")
            about = tool.text("description")
            # The namespace's description is said once, on the first of its tools.
            added = [
                self._add(inner, name, "" if place else about, loaded)
                for place, inner in enumerate(tool.children("tools", self._most))
            ]
            inside = [each for each in added if each]
            return {"type": kind, "name": name, "description": about, "tools": inside}
        if kind == "custom":
            function, repeated = custom_tools.as_function(tool), tool.values
        elif kind == "function":
            function = _function(tool, tool.text("name", None))
            repeated = function | {"type": kind}
        elif kind == SEARCH and tool.get("execution") == "client":
            function, repeated = _function(tool, SEARCH), tool.values
        else:
            tool.ignored.add(f"tools.{kind}")
            return None
        name = function_name(function["name"], namespace)
        shown = {"name": name, "description": f"{preface}\n{function['description']}".strip()}
        deferred = tool.flag("defer_loading") and not loaded
        self._by_name[name] = Tool(kind, function["name"], namespace, function | shown, deferred)
        self._declared[name] = self._by_name[name]
        return repeated

    def _choice(self, fields: Fields) -> tuple[Json | str, set[str]]:
        """The chat's `tool_choice`, and the functions that it names."""
        if isinstance(fields.get("tool_choice"), str | None):
            return fields.text("tool_choice", "auto"), set()
        choice = fields.child("tool_choice")
        if choice.text("type", None) == "allowed_tools":
            names = [n for each in choice.children("tools", self._most) for n in self._named(each)]
            allowed = {
                "mode": choice.get("mode"),
                "tools": [{"function": {"name": name}} for name in names],
            }
            return {"type": "allowed_tools", "allowed_tools": allowed}, set(names)
        if not (names := self._named(choice)):
            advice = "this server runs no built-in tools, so leave it out or name a function"
            raise choice.unsupported("type", advice)
        return {"function": {"name": names[0]}}, set(names)

    def _named(self, choice: Fields) -> list[str]:
        kind = choice.text("type", "function")
        if kind == SEARCH:
            return [SEARCH] if SEARCH in self._by_name else []
        if kind not in _CALLABLE:
            return []
        return [function_name(choice.text("name", None), choice.text("namespace"))]


def _function(tool: Fields, name: str) -> Json:
    return {
        "name": name,
        "description": tool.text("description"),
        "parameters": tool.child("parameters").values,
        "strict": tool.flag("strict"),
    }
