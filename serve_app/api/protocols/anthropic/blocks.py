"""Anthropic's content blocks, as the parts of a chat message."""

import orjson

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields

_UNREAD = ("type", "cache_control", "tool_use_id", "id", "caller")
_LONGEST_RECORD = 16_000


def blocks_in(holder: Fields, name: str, most: int) -> list[Fields]:
    if isinstance(text := holder.get(name), str):
        return [holder.derived({"type": "text", "text": text})] if text else []
    return list(holder.children(name, most))


def parts_of(holder: Fields, name: str, most: int) -> list[Json]:
    return [part for block in blocks_in(holder, name, most) for part in as_parts(block, most)]


def as_parts(block: Fields, most: int) -> list[Json]:
    if block.get("citations") == {"enabled": True}:
        block.ignored.add("citations")
    match kind := block.text("type", None):
        case "text":
            return [text_part(block.text("text", None))]
        case "image":
            return [{"type": "image_url", "image_url": {"url": _url(block.child("source"))}}]
        case "document":
            heading = _labelled(block, "title", "context")
            return heading + _document(block.child("source"), most)
        case "search_result":
            return _labelled(block, "title", "source") + parts_of(block, "content", most)
        case "tool_reference":
            return [text_part(f"The tool {block.text('tool_name', None)} can now be called.")]
        case "compaction":
            if "encrypted_content" in block and "content" not in block:
                raise block.unsupported("type", "only its own server can read it; send the history")
            return [text_part(block.text("content"))]
        case "container_upload":
            raise block.unsupported("type", "this server stores no files, so send the file's text")
        case "fallback" | "mcp_tool_listing" | "redacted_thinking":
            return []
    if not kind.endswith(("_tool_use", "_tool_result", "_state")):
        raise block.bad("type", f"is '{kind[:80]}', which is no kind of content block known here")
    # What a server tool did in an earlier turn, on another server, is kept as text.
    kept = _readable({name: value for name, value in block.values.items() if name not in _UNREAD})
    return [text_part(f"{kind}: {orjson.dumps(kept).decode()[:_LONGEST_RECORD]}")]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _labelled(block: Fields, *names: str) -> list[Json]:
    return [text_part(f"{name.title()}: {block.text(name)}") for name in names if block.text(name)]


def _url(source: Fields) -> str:
    """Empty for a stored file, which then fares like anything else that can't be read."""
    match source.choice("type", ("base64", "url", "file")):
        case "base64":
            return f"data:{source.text('media_type', None)};base64,{source.text('data', None)}"
        case "url":
            return source.text("url", None)
    return ""


def _document(source: Fields, most: int) -> list[Json]:
    match source.text("type", None):
        case "text":
            return [text_part(source.text("data", None))]
        case "content":
            return parts_of(source, "content", most)
    return [{"type": "file", "file": {"file_data": _url(source)}}]


def _readable(value: object) -> object:
    if isinstance(value, list):
        return [_readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    hidden = ("data",) if value.get("type") == "base64" else ()
    return {
        name: _readable(item)
        for name, item in value.items()
        if name not in hidden and not name.startswith("encrypted_")
    }
