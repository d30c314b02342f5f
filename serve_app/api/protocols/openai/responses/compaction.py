"""A conversation replaced by its summary. The item holds that whole, so nothing is stored."""

import base64
from dataclasses import replace

from serve_app.api.body import Json
from serve_app.api.generation.chat import ChatGeneration
from serve_app.api.parsing import media
from serve_app.api.parsing.fields import Fields

ASK = (
    "Summarise this conversation for a colleague who will carry on with it and has not seen it. "
    "Give the goal, the facts and names that matter, what has been done, and what is left to do."
)
_FORMAT = "drover1:"
_HEADING = "The earlier part of this conversation has been replaced by these notes."
_LONGEST_SUMMARY = 2048


def limit_summary(generation: ChatGeneration) -> None:
    most = max(1, min(_LONGEST_SUMMARY, generation.request.facts.context // 5))
    generation.call = replace(generation.call, body=generation.call.body | {"max_tokens": most})


def packed(summary: str, messages: list[Json], context: int) -> str:
    """The summary, and as many of the user's latest words as fill about a quarter of `context`."""
    said = [
        text
        for message in messages
        if message["role"] == "user"
        for part in media.as_parts(message["content"])
        if (text := part.get("text", "").removesuffix(ASK).strip())
    ]
    kept: list[str] = []
    room = context
    for text in reversed(said):
        if (room := room - len(text.encode())) < 0:
            break
        kept.insert(0, text.removeprefix(_HEADING).strip())
    quoted = ["The user's last messages:", *kept] if kept else []
    notes = "\n\n".join([_HEADING, *quoted, "Summary:", summary.strip()])
    return _FORMAT + base64.b64encode(notes.encode()).decode()


def unpacked(item: Fields) -> str:
    content = item.text("encrypted_content")
    if not content.startswith(_FORMAT):
        advice = "only the server that compacted a conversation can read it, so send it whole"
        raise item.unsupported("type", advice)
    try:
        return base64.b64decode(content.removeprefix(_FORMAT), validate=True).decode()
    except ValueError:
        raise item.bad("encrypted_content", "is damaged; send it as it came") from None
