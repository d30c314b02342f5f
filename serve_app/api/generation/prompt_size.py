"""Judges a prompt by its size alone, since an engine takes a second to tokenise a megabyte."""

import math
import string
from collections.abc import Iterator
from typing import Any

from serve_app.api.body import Json
from serve_app.api.parsing import media
from serve_app.api.parsing.conversation import text_size, without_oldest_turns
from serve_app.api.request.engine_errors import ContextExceeded
from serve_app.api.request.stages import AdmittedRequest

# No text averages more bytes a token than these. Only runs of one character come near them.
_LETTERS_PER_TOKEN, _BLANKS_PER_TOKEN, _OTHERS_PER_TOKEN = 64, 1024, 256
_LETTERS = (string.ascii_letters + string.digits).encode()
_BLANKS = string.whitespace.encode()
_PIECE = 2**20
MOST_COUNTED = 8 * 2**20
"""The characters that are tokenised for a count, even if they can't fit the context."""


def least_tokens(value: Any, enough: float) -> float:
    """Of a text, or of all the texts in a value. It stops counting above `enough`."""
    count = 0.0
    for item in _texts(value):
        for start in range(0, len(item), _PIECE):
            data = item[start : start + _PIECE].encode()
            rest = data.translate(None, _LETTERS)
            others = len(rest.translate(None, _BLANKS))
            count += (len(data) - len(rest)) / _LETTERS_PER_TOKEN + others / _OTHERS_PER_TOKEN
            count += (len(rest) - others) / _BLANKS_PER_TOKEN
            if count > enough:
                return count
    return count


def check_text(request: AdmittedRequest, prompt: Any, advice: str = "") -> None:
    """Refuses text that can't fit. Arrays of tokens cost nothing, so the engine counts those."""
    context = request.facts.context
    if (count := least_tokens(prompt, context)) > context:
        raise ContextExceeded(
            f"This model's maximum context length is {context} tokens. However, your request has "
            f"at least {math.ceil(count)} input tokens. Please reduce the length of the input."
            + advice
        )


def check_countable(request: AdmittedRequest, prompt: Any) -> None:
    """Clients count tokens to learn by how much a prompt is too long, so more is allowed."""
    if sum(map(len, _texts(prompt))) > MOST_COUNTED:
        check_text(request, prompt, f" At most {MOST_COUNTED:,} characters are counted.")


def shortened(text: str, context: int, *, keep_end: bool = False) -> str:
    """Enough of a text to overfill the context, for whoever cuts it to fit by its tokens."""
    size = 2 * context * _LETTERS_PER_TOKEN
    while size < len(text):
        piece = text[-size:] if keep_end else text[:size]
        if least_tokens(piece, context) > context:
            return piece
        size *= 2
    return text


def fitted_text(request: AdmittedRequest, given: Json) -> Json:
    """A completion's input fields. Only an infill's are cut to fit, as the engine does."""
    context = request.facts.context
    if "input_suffix" not in given:
        prompt = given["prompt"]
        several = isinstance(prompt, list) and not any(type(item) is int for item in prompt)
        for each in prompt if several else [prompt]:
            check_text(request, each)
        return given
    cut: Json = {
        name: shortened(given[name], context, keep_end=name != "input_suffix")
        for name in given.keys() & {"input_prefix", "prompt", "input_suffix"}
    }
    if "input_extra" in given:
        cut["input_extra"], room = [], float(context)
        for chunk in reversed(given["input_extra"]):
            kept = {name: shortened(text, context, keep_end=True) for name, text in chunk.items()}
            cut["input_extra"].insert(0, kept)
            if (room := room - least_tokens(kept["text"], room)) < 0:
                break
    return cut


def chat_texts(body: Json) -> list[Any]:
    """What a template makes a prompt of."""
    return [list(map(_said, body["messages"])), body.get("tools"), body.get("chat_template_kwargs")]


def fitted_chat(request: AdmittedRequest, body: Json, *, drops_history: bool) -> Json:
    """Refuses a chat that can't fit, unless leaving out some of its history may help."""
    context, messages = request.facts.context, body["messages"]
    if least_tokens(chat_texts(body), context) <= context:
        return body
    question = max((n for n, each in enumerate(messages) if each["role"] == "user"), default=0)
    # Most templates leave out the reasoning of earlier turns, so it is no cause for a refusal.
    messages = [
        {name: value for name, value in each.items() if name != "reasoning_content"}
        for each in messages[:question]
    ] + messages[question:]
    if drops_history and (kept := _newest(messages, context)) != messages:
        request.ignored.add("oldest_messages")
        messages = kept
    check_text(request, chat_texts(body := body | {"messages": messages}))
    return body


def _newest(messages: list[Json], context: int) -> list[Json]:
    """Drops only what can't fit. The engine's own count then settles the rest."""
    room = float(context)
    for place in range(len(messages) - 1, -1, -1):
        if (room := room - least_tokens(_said(messages[place]), room)) < 0:
            older = [each for each in messages[: place + 1] if each["role"] != "system"]
            return without_oldest_turns(messages, sum(map(text_size, older))) if older else messages
    return messages


def _said(message: Json) -> Json:
    """Images and audio are left out, since their bytes say nothing of their tokens."""
    return message | {"content": [part.get("text") for part in media.as_parts(message["content"])]}


def _texts(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(item := waiting.pop(), str):
            yield item
        elif isinstance(item, list):
            waiting += item
        elif isinstance(item, dict):
            waiting += [*item, *item.values()]
