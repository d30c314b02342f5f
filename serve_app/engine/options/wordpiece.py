"""Text for an uncased BERT, rewritten so that llama.cpp gives it the reference's token ids.

llama.cpp's accent stripping also takes Indic vowel signs and most of each Hangul syllable. So it
is turned off, and done here as the `tokenizers` library does it.
"""

import asyncio
import re
import string
import unicodedata
from functools import lru_cache
from typing import Any

import orjson

from serve_app.engine.options.plan import Plan

# Builds without this key strip no accents. They only decompose, which `normalise` has done already.
KEEP_ACCENTS = "tokenizer.ggml.normalizer.strip_accents=bool:false"

_TEXTS = {
    "/v1/embeddings": ("input",),
    "/v1/rerank": ("query", "documents"),
    "/tokenize": ("content",),
}
_MAX_INLINE_BYTES = 2**15
_LONGEST_WORD = 100
# A Linear B syllable. No vocabulary has it, so a word that holds it becomes [UNK].
_UNKNOWN = "\U00010000"
_CHINESE = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
    "\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)
_TOO_LONG = re.compile(f"w{{{_LONGEST_WORD + 1},}}")


def applies(plan: Plan) -> bool:
    """Whether to rewrite this model's texts. Not if `engine_args` overrides the normaliser."""
    overridden = any("tokenizer.ggml.normalizer." in word for word in plan.config.engine_args)
    return plan.uncased_wordpiece and not overridden


async def rewritten(path: str, body: bytes) -> bytes:
    """The body of a call, with its texts normalised. The same object if none needs it."""
    if len(body) > _MAX_INLINE_BYTES:
        return await asyncio.to_thread(_rewrite, path, body)
    return _rewrite(path, body)


def _rewrite(path: str, body: bytes) -> bytes:
    try:
        request = orjson.loads(body) if path in _TEXTS else None
    except orjson.JSONDecodeError:
        return body  # The engine will say what is wrong with it.
    if not isinstance(request, dict):
        return body
    texts = {key: _normalise_value(request[key]) for key in _TEXTS[path] if key in request}
    changed = any(value != request[key] for key, value in texts.items())
    return orjson.dumps(request | texts) if changed else body


def normalise(text: str) -> str:
    if text.isascii():
        kinds = text.encode().translate(_ASCII_KINDS)
        if b"x" not in kinds and b"w" * (_LONGEST_WORD + 1) not in kinds:
            return text
    text = text.translate(
        {ord(character): _normalise_character(character) for character in set(text)}
    )
    shape = text.translate({ord(character): _kind(character) for character in set(text)})
    pieces, end = [], 0
    for word in _TOO_LONG.finditer(shape):
        pieces += [text[end : word.start()], _UNKNOWN]
        end = word.end()
    return "".join([*pieces, text[end:]]) or " "


def _normalise_value(value: Any) -> Any:
    if isinstance(value, list):
        return [normalise(item) if isinstance(item, str) else item for item in value]
    return normalise(value) if isinstance(value, str) else value


@lru_cache(maxsize=2**15)
def _normalise_character(character: str) -> str:
    if _kind(character) == "x":
        return ""
    if character.isascii():
        return character  # Special tokens, such as [MASK], are known by their capitals.
    if character == "\u2581":
        return _UNKNOWN  # It is llama.cpp's own mark for the start of a word.
    parts = unicodedata.normalize("NFD", character)
    return "".join(part.lower() for part in parts if unicodedata.category(part) != "Mn")


def _kind(character: str) -> str:
    """`x` if the tokenizer drops it, `w` if it is part of a word, or a space if it ends one."""
    category = unicodedata.category(character)
    if character in "\t\n\r" or character in string.punctuation or category[0] in "PZ":
        return " "
    if category in ("Cc", "Cf", "Co") or character == "\ufffd":
        return "x"
    return " " if _CHINESE.match(character) else "w"


_ASCII_KINDS = "".join(_kind(chr(code)) for code in range(256)).encode()
