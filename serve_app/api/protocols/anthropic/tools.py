"""An Anthropic request's tools, some of which the model sees only once they are referred to."""

import orjson

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields


class Tools:
    def __init__(self, fields: Fields, most: int) -> None:
        self._functions: dict[str, Json] = {}
        self._hidden: set[str] = set()
        self._built_in: set[str] = set()
        tools = list(fields.children("tools", most))
        for tool in tools:
            self._define(tool)
        if any(tool.text("type").startswith("tool_search_tool") for tool in tools):
            # That search is not run here, so a deferred tool could never be found.
            self._hidden.clear()

    def show(self, name: str) -> None:
        self._hidden.discard(name)

    def change(self, block: Fields) -> None:
        """Applies a `tool_addition` or a `tool_removal`."""
        tool = block.child("tool")
        if "definition" in tool:
            self._define(tool := tool.child("definition"))
        if block.get("type") == "tool_addition":
            self.show(tool.text("name"))
        else:
            self._hidden.add(tool.text("name"))

    def as_chat(self, choice: Fields) -> Json:
        kind = choice.choice("type", ("auto", "any", "tool", "none"), "auto")
        chat: Json = {"tool_choice": "required" if kind == "any" else kind}
        if kind == "tool":
            if (name := choice.text("name", None)) in self._built_in:
                advice = "this server runs no built-in tools, so leave it out or name your own"
                raise choice.unsupported("name", advice)
            self.show(name)
            chat["tool_choice"] = {"function": {"name": name}}
        if "disable_parallel_tool_use" in choice:
            chat["parallel_tool_calls"] = not choice.flag("disable_parallel_tool_use")
        shown = [function for name, function in self._functions.items() if name not in self._hidden]
        return chat | {"tools": [{"function": function} for function in shown]}

    def _define(self, tool: Fields) -> None:
        if (kind := tool.text("type", "custom")) != "custom":
            tool.ignored.add(f"tools.{kind}")
            self._built_in.add(tool.text("name"))
            return
        name, description = tool.text("name", None), tool.text("description")
        for example in tool.array("input_examples"):
            description += f"\nAn example of its input: {orjson.dumps(example).decode()}"
        self._functions[name] = {
            "name": name,
            "description": description,
            "parameters": tool.child("input_schema").values,
            "strict": tool.flag("strict"),
        }
        if tool.flag("defer_loading"):
            self._hidden.add(name)
