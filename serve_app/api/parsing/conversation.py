"""A chat's messages, in the one form that every engine build and template takes."""

import re
from itertools import compress

import orjson

from serve_app.api.body import Json, loads
from serve_app.api.parsing import media
from serve_app.api.parsing.fields import Fields
from serve_app.config.ingress import IngressConfig

_ROLES = ("system", "developer", "user", "assistant", "tool")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_PARTS = ("text", "refusal", *media.KINDS, *_THOUGHTS)
# Claude Code begins each request with a line that changes, so no prompt could be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def read_messages(fields: Fields, config: IngressConfig) -> list[Json]:
    fields.need("messages")
    items = list(fields.children("messages", config.limits.max_inputs))
    question = media.question_at([item.get("role") for item in items])
    messages: list[Json] = []
    for place, item in enumerate(items):
        message = _message(item, config, place == question)
        if len(messages) == 1 and messages[0]["role"] == message["role"] == "system":
            # Many templates take only one system message.
            messages[0] = _joined([messages[0], message])
        else:
            messages.append(message)
    if messages and messages[-1] == {"role": "assistant", "content": ""}:
        # A UI's placeholder for the reply. The engine would leave out the reply's header.
        messages.pop()
    if not messages:
        raise fields.bad("messages", "must hold at least one message")
    # The engine continues one final assistant message, and refuses several.
    start = max((n + 1 for n, m in enumerate(messages) if m["role"] != "assistant"), default=0)
    if len(messages) - start > 1:
        messages[start:] = [_joined(messages[start:])]
    return messages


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
            folded[-1] = _joined([last, message])
        else:
            folded.append(message)
    return folded


def without_oldest_turns(messages: list[Json], size: float) -> list[Json]:
    """Drops about `size` bytes: whole turns, and then the last turn's calls with their results."""
    roles = [message["role"] for message in messages]
    question = max((n for n, role in enumerate(roles) if role == "user"), default=0)
    start, dropped = 0, 0
    for place, role in enumerate(roles):
        if dropped and role == ("user" if place <= question else "assistant"):
            start = place
            if dropped >= size:
                break
        if role != "system" and place != question:
            dropped += text_size(messages[place])
    stay = (n >= start or n == question or role == "system" for n, role in enumerate(roles))
    return list(compress(messages, stay))


def text_size(message: Json) -> int:
    """Images are left out, since their bytes say nothing of their tokens."""
    parts = [part.get("text", "") for part in media.as_parts(message["content"])]
    return len(orjson.dumps(message | {"content": parts}))


def _joined(messages: list[Json]) -> Json:
    joined = {name: value for message in messages for name, value in message.items()}
    contents = [message["content"] for message in messages]
    if all(isinstance(content, str) for content in contents):
        joined["content"] = "\n\n".join(filter(None, contents))
    else:
        joined["content"] = [part for content in contents for part in media.as_parts(content)]
    if "reasoning_content" in joined:
        joined["reasoning_content"] = "".join(m.get("reasoning_content", "") for m in messages)
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for m in messages for call in m.get("tool_calls", ())]
    return joined


def _message(item: Fields, config: IngressConfig, asked_about: bool) -> Json:
    role = item.choice("role", _ROLES).replace("developer", "system")
    if role != "assistant":
        item.need("content")
    content, thoughts = _content(item, config, asked_about)
    if role == "system" and isinstance(content, str):
        content = _BILLING_LINE.sub("", content)
    message: Json = {"role": role, "content": content or item.text("refusal")}
    if name := item.text("name"):
        message["name"] = name
    if role == "tool":
        message["tool_call_id"] = item.text("tool_call_id")
    if role == "assistant":
        if "audio" in item:
            item.ignore("audio")
        if reasoning := item.text("reasoning_content") or item.text("reasoning") or thoughts:
            message["reasoning_content"] = reasoning
        if calls := [_call(call) for call in item.children("tool_calls")]:
            message["tool_calls"] = calls
    return message


def _content(
    item: Fields, config: IngressConfig, asked_about: bool
) -> tuple[str | list[Json], str]:
    """The message's content, and the reasoning among its parts."""
    content = item.get("content")
    if isinstance(content, str | None):
        return content or "", ""
    if not isinstance(content, list):
        raise item.bad("content", "must be a string or an array of parts")
    parts, thoughts = [], []
    for part in item.children("content", config.limits.max_inputs):
        kind = part.choice("type", _PARTS)
        if kind in media.KINDS:
            parts.append(media.read_media(part, kind, config, asked_about=asked_about))
        elif kind not in _THOUGHTS:
            parts.append({"type": "text", "text": part.text(kind, None)})
        elif isinstance(part.get(kind), list):  # Mistral's form.
            thoughts += [inner.text("text") for inner in part.children(kind)]
        else:
            thoughts.append(part.text(kind) or part.text("text"))
    return media.as_content(parts), "".join(thoughts)


def _call(call: Fields) -> Json:
    call.choice("type", ("function",), "function")
    function = call.child("function")
    arguments = function.get("arguments") or {}
    try:
        parsed = loads(arguments.encode()) if isinstance(arguments, str) else arguments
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
