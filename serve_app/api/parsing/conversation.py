"""A chat's messages, in the one form that every engine build and template takes."""

import orjson

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PARTS = ("text", "refusal", "image_url", "input_audio")


def read_messages(fields: Fields, config: IngressConfig) -> list[Json]:
    fields.need("messages")
    messages: list[Json] = []
    for item in fields.children("messages", config.limits.max_inputs):
        message = _message(item, config)
        if len(messages) == 1 and messages[0]["role"] == message["role"] == "system":
            # Many templates take only one system message.
            messages[0] = _joined(messages[0], message)
        else:
            messages.append(message)
    if messages and messages[-1] == {"role": "assistant", "content": ""}:
        # A UI's placeholder for the reply. The engine would leave out the reply's header.
        messages.pop()
    if not messages:
        raise fields.bad("messages", "must hold at least one message")
    return messages


def has_image(messages: list[Json]) -> bool:
    lists = (m["content"] for m in messages if isinstance(m["content"], list))
    return any(part["type"] == "image_url" for parts in lists for part in parts)


def is_prefilled(messages: list[Json]) -> bool:
    """Whether the reply continues the last message."""
    return bool(messages[-1]["role"] == "assistant")


def without_late_system(messages: list[Json]) -> list[Json]:
    """For strict templates: later system text becomes the user's, and turns alternate."""
    folded = messages[:1]
    for message in messages[1:]:
        if message["role"] == "system":
            message = {"role": "user", "content": message["content"]}
        last = folded[-1]
        if last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            folded[-1] = _joined(last, message)
        else:
            folded.append(message)
    return folded


def _joined(first: Json, second: Json) -> Json:
    contents = [first["content"], second["content"]]
    if all(isinstance(content, str) for content in contents):
        return first | second | {"content": "\n\n".join(contents)}
    lists = [[{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents]
    return first | second | {"content": lists[0] + lists[1]}


def _message(item: Fields, config: IngressConfig) -> Json:
    role = item.choice("role", _ROLES)
    if role != "assistant":
        item.need("content")
    message = {"role": "system" if role == "developer" else role, "content": _content(item, config)}
    if name := item.text("name"):
        message["name"] = name
    if role == "tool":
        message["tool_call_id"] = item.text("tool_call_id")
    if role == "assistant":
        if "function_call" in item:
            raise item.unsupported("function_call", "use 'tool_calls'")
        if reasoning := item.text("reasoning_content") or item.text("reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [_call(call) for call in item.children("tool_calls")]:
            message["tool_calls"] = calls
    return message


def _content(item: Fields, config: IngressConfig) -> str | list[Json]:
    content = item.get("content")
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise item.bad("content", "must be a string or an array of parts")
    parts = [_part(part, config) for part in item.children("content", config.limits.max_inputs)]
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _part(part: Fields, config: IngressConfig) -> Json:
    kind = part.choice("type", _PARTS)
    if kind in ("text", "refusal"):
        return {"type": "text", "text": part.text(kind, None)}
    if kind == "input_audio":
        audio = part.child(kind)
        data = audio.text("data", None)
        if data.startswith(("http", "file:")):
            raise audio.bad("data", "must be base64 data, not an address")
        return {"type": kind, kind: {"data": data, "format": audio.text("format", "wav")}}
    url = part.get(kind) if isinstance(part.get(kind), str) else part.child(kind).text("url", None)
    remote = config.allow_image_urls and url.startswith(("http://", "https://"))
    if not remote and not (url.startswith("data:image/") and ";base64," in url[:200]):
        raise BadRequest(
            f"The image in '{part.path}' must be a URL of the form data:image/png;base64,... "
            "Files are never read, and http(s) URLs need the ingress's `allow_image_urls`.",
            code="invalid_image_url",
            param=part.where(kind),
        )
    return {"type": kind, kind: {"url": url}}


def _call(call: Fields) -> Json:
    call.choice("type", ("function",), "function")
    function = call.child("function")
    arguments = function.get("arguments") or {}
    try:
        parsed = orjson.loads(arguments) if isinstance(arguments, str) else arguments
        # Deeper nesting than orjson writes could overflow the engine's stack.
        text = orjson.dumps(parsed).decode() if isinstance(parsed, dict) else None
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        text = None
    # A call that was cut off stays in an agent's history, so a refusal would end the session.
    text = text or orjson.dumps({"invalid_arguments": arguments}).decode()
    return {
        "id": call.text("id"),
        "type": "function",
        "function": {"name": function.text("name", None), "arguments": text},
    }
