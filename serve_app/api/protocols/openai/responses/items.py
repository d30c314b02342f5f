"""A Responses request's `input`, as a chat's messages."""

import orjson

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.api.protocols.openai import custom_tools
from serve_app.api.protocols.openai.responses import compaction
from serve_app.api.protocols.openai.responses.tools import SEARCH, Tools, function_name

STATELESS = (
    "this server stores nothing, so send the whole conversation in 'input', or give its ingress a "
    "`state_dir`"
)
_ROLES = ("user", "assistant", "system", "developer")
_TEXTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text", "refusal")
# These mean nothing to a model, or are images and blobs that would fill its context.
_UNREAD = ("id", "status", "call_id", "caller", "encrypted_content", "fingerprint", "image_url")
_LONGEST_RECORD = 16_000


class History:
    def __init__(self, fields: Fields, tools: Tools, most: int) -> None:
        self._tools, self._most = tools, most
        self.messages: list[Json] = []
        self.settings: Json = {}
        """What later items change of the request's `reasoning` and `text`."""
        self.compacts = False
        """Whether it asks for a summary in place of a reply."""
        self._after_summary = False
        if instructions := fields.text("instructions"):
            self.messages.append({"role": "system", "content": instructions})
        given = fields.get("input") if instructions else fields.need("input")
        if isinstance(given, str):
            self.messages.append({"role": "user", "content": given})
            return
        for item in fields.children("input", most):
            self._add(item)
        if not self.messages:
            raise fields.bad("input", "must hold at least one item")

    def _add(self, item: Fields) -> None:
        joins, self._after_summary = self._after_summary, False
        # A response that compacted is continued with its trigger, and the item that answered it.
        if self.compacts and kind_of(item) != "compaction":
            raise item.bad("type", "can't follow a compaction_trigger")
        match kind_of(item):
            case "item_reference":
                raise item.unsupported("type", STATELESS)
            case "compaction":
                self.messages = [m for m in self.messages if m["role"] in ("system", "developer")]
                self._tell(compaction.unpacked(item))
                self._after_summary, self.compacts = True, False
            case "compaction_trigger":
                self._tell(compaction.ASK)
                self.compacts = True
            case "message":
                role, content = item.choice("role", _ROLES), self._content(item, "content")
                if role == "assistant":
                    self._reply()["content"] += content
                elif role == "user" and joins:
                    self.messages[-1]["content"] += [{"type": "text", "text": "\n\n"}, *content]
                else:
                    self.messages.append({"role": role, "content": content})
            case "reasoning":
                parts = item.children("content" if item.get("content") else "summary", self._most)
                if thought := "".join(part.text("text") for part in parts):
                    self._reply()["reasoning_content"] += thought
            case "function_call":
                self._call(item, item.text("name", None), item.text("arguments"))
            case "custom_tool_call":
                self._call(item, item.text("name", None), custom_tools.as_arguments(item))
            case "tool_search_call":
                self._call(item, SEARCH, item.get("arguments"))
            case "function_call_output" | "custom_tool_call_output":
                self._result(item, self._content(item, "output"))
            case "tool_search_output":
                self._result(item, _found(self._tools.add(item, "tools", loaded=True)))
            case "additional_tools":
                self._tools.add(item, "tools")
            case "configuration_update":
                self._tools.update(item.child("tools"))
                self.settings |= {
                    n: item.child(n).values for n in ("reasoning", "text") if n in item
                }
            case _:
                self._record(item)

    def _tell(self, text: str) -> None:
        """Adds to the user's turn, since many templates refuse two in a row."""
        if self.messages and self.messages[-1]["role"] == "user":
            self.messages[-1]["content"].append({"type": "text", "text": f"\n\n{text}"})
        else:
            self.messages.append({"role": "user", "content": [{"type": "text", "text": text}]})

    def _reply(self) -> Json:
        """The assistant's turn: its reasoning, text and calls are separate items here."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            turn = {"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []}
            self.messages.append(turn)
        return self.messages[-1]

    def _call(self, item: Fields, name: str, arguments: object) -> None:
        function = {"name": function_name(name, item.text("namespace")), "arguments": arguments}
        self._reply()["tool_calls"].append({"id": item.text("call_id"), "function": function})

    def _result(self, item: Fields, content: str | list[Json]) -> None:
        """Templates want a result next to its call, so what the user said meanwhile follows it."""
        call, place = item.text("call_id"), len(self.messages)
        while place and self.messages[place - 1]["role"] == "user":
            place -= 1
        if not place or not _awaits_result(self.messages[place - 1]):
            place = len(self.messages)
        self.messages.insert(place, {"role": "tool", "tool_call_id": call, "content": content})

    def _record(self, item: Fields) -> None:
        """What a built-in tool did in an earlier turn, on another server, is kept as text."""
        kept = {name: value for name, value in item.values.items() if name not in _UNREAD}
        for name in ("result", "output"):
            if item.get("type") in ("image_generation_call", "computer_call_output"):
                kept.pop(name, None)
        part = {"type": "text", "text": orjson.dumps(kept).decode()[:_LONGEST_RECORD]}
        if item.text("type").endswith("_call"):
            self._reply()["content"].append(part)
        else:
            self.messages.append({"role": "user", "content": [part]})

    def _content(self, item: Fields, name: str) -> list[Json]:
        if isinstance(text := item.need(name), str):
            return [{"type": "text", "text": text}]
        return [_part(part) for part in item.children(name, self._most)]


def _awaits_result(message: Json) -> bool:
    return message["role"] == "tool" or bool(message.get("tool_calls"))


def kind_of(item: Fields) -> str:
    return item.text("type", "item_reference" if item.values.keys() == {"id"} else "message")


def given_items(fields: Fields) -> list[Json]:
    if isinstance(given := fields.get("input"), str):
        return [{"role": "user", "content": given}]
    return [item.values for item in fields.children("input")]


def _found(tools: list[Json]) -> str:
    names = [
        function_name(inner.get("name", SEARCH), tool["name"] if "tools" in tool else "")
        for tool in tools
        for inner in tool.get("tools", [tool])
    ]
    return f"These tools can now be called: {', '.join(names)}." if names else "No tools found."


def _part(part: Fields) -> Json:
    if part.get("type") == "input_video_reference":
        return {"type": "file", "file": {}}  # It fares like any other file that can't be read.
    kind = part.choice("type", (*_TEXTS, "input_image", "input_file", "input_audio"))
    if kind in _TEXTS:
        return {"type": "text", "text": part.text(kind if kind == "refusal" else "text", None)}
    if kind == "input_image":
        # A stored image has no URL, and fares like any other that can't be read.
        url = part.text("image_url", "" if "file_id" in part else None)
        return {"type": "image_url", "image_url": {"url": url}}
    if kind == "input_file":
        return {"type": "file", "file": part.values}
    if kind in part:
        return {"type": kind, kind: part.get(kind)}
    if not (data := part.text("audio_url").partition(";base64,")[2]):
        raise part.unsupported("type", "send audio as a data:audio/wav;base64, URL")
    return {"type": kind, kind: {"data": data}}
