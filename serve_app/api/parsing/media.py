"""Images, audio and files in a chat, and what stands in for those that a model can't read.

What the user is asking about gets a 400. Anything else stays in a client's history, where a
refusal would end the conversation for good, so it becomes a short note.
"""

import base64
import json

from serve_app.api.body import Json
from serve_app.api.parsing.fields import Fields
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest

KINDS = ("image_url", "input_audio", "file")
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")


def read_media(part: Fields, kind: str, config: IngressConfig, *, asked_about: bool) -> Json:
    if kind == "input_audio":
        return _audio(part.child(kind))
    found = _file(part.child(kind)) if kind == "file" else _image(part, config)
    if not isinstance(found, BadRequest):
        return found
    if asked_about:
        raise found
    part.ignore(kind)
    return _note("A file" if kind == "file" else "An image")


def question_at(roles: list[object]) -> int | None:
    """The place of the user's message that is being answered, unless tool results are."""
    for place in range(len(roles) - 1, -1, -1):
        if roles[place] == "user":
            # Some clients put a tool's images into a user message after its result.
            return None if place and roles[place - 1] == "tool" else place
        if roles[place] == "tool":
            break
    return None


def has_image(message: Json) -> bool:
    content = message["content"]
    return isinstance(content, list) and any(part["type"] == "image_url" for part in content)


def without_images(messages: list[Json], model: str) -> list[Json]:
    place = question_at([message["role"] for message in messages])
    if place is not None and has_image(messages[place]):
        raise BadRequest(
            f"The model '{model}' takes no images: it has no multimodal projector (`mmproj`). "
            "Leave the image out, or use a vision model.",
            code="images_not_supported",
            param="messages",
        )
    return [_with_notes(message) if has_image(message) else message for message in messages]


def with_images_from_user(messages: list[Json]) -> list[Json]:
    """Templates take images from the user only, so a tool's go into the turn after its results."""
    moved: list[Json] = []
    images: list[Json] = []
    for message in messages:
        if message["role"] == "tool" and has_image(message):
            images += [part for part in message["content"] if part["type"] == "image_url"]
            rest = [part for part in message["content"] if part["type"] != "image_url"]
            message = message | {"content": as_content(rest)}
        elif images and message["role"] == "user":
            message, images = message | {"content": images + as_parts(message["content"])}, []
        elif images and message["role"] != "tool":
            moved.append({"role": "user", "content": images})
            images = []
        moved.append(message)
    return moved + [{"role": "user", "content": images}] * bool(images)


def as_content(parts: list[Json]) -> str | list[Json]:
    """Plain text where possible, which every template takes."""
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_notes(message: Json) -> Json:
    parts = [_note("An image") if p["type"] == "image_url" else p for p in message["content"]]
    return message | {"content": as_content(parts)}


def _note(what: str) -> Json:
    return {"type": "text", "text": f"[{what} is left out here, because you can't read it.]"}


def _audio(audio: Fields) -> Json:
    data = audio.text("data", None)
    if data.startswith(("http", "file:")):
        raise audio.bad("data", "must be base64 data, not an address")
    given = {"data": data, "format": audio.text("format", "wav")}
    return {"type": "input_audio", "input_audio": given}


def _image(part: Fields, config: IngressConfig) -> Json | BadRequest:
    given = part.get("image_url")
    url = given if isinstance(given, str) else part.child("image_url").text("url", None)
    remote = config.allow_image_urls and url.startswith(("http://", "https://"))
    if remote or (url.startswith("data:image/") and ";base64," in url[:200]):
        return {"type": "image_url", "image_url": {"url": url}}
    return BadRequest(
        f"The image in '{part.path}' must be a URL of the form data:image/png;base64,... "
        "Files are never read, and http(s) URLs need the ingress's `allow_image_urls`.",
        code="invalid_image_url",
        param=part.where("image_url"),
    )


def _file(file: Fields) -> Json | BadRequest:
    header, _, data = file.text("file_data").partition(";base64,")
    if not header.removeprefix("data:").startswith(_TEXT_TYPES):
        advice = "models here read text, so send the file's text or a data:text/plain;base64, URL"
        return file.unsupported("file_data", advice)
    try:
        raw = base64.b64decode(data)
    except ValueError:
        return file.bad("file_data", "is not valid base64")
    text, name = raw.decode(json.detect_encoding(raw), "replace"), file.text("filename")
    return {"type": "text", "text": f"{name}\n{text}" if name else text}
