"""Every field, item and block of the SDKs' requests is served, or refused for a known reason."""

import collections.abc
import re
import types
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types import completion_create_params
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from typing_extensions import get_type_hints, is_typeddict

from serve_app.api.parsing.fields import Fields
from serve_app.api.protocols.anthropic import messages
from serve_app.api.protocols.openai import chat, completions
from serve_app.api.protocols.openai.responses.request import ResponseRequest
from serve_app.config.ingress import IngressConfig
from serve_app.errors import BadRequest
from tests.support.api_clients import user

PLAIN = {str: "x", int: 1, float: 1.0, bool: True, object: {}}
SCHEMAS = ("schema", "parameters", "input_schema")


def examples(kind, within=()):
    """Values that, between them, use every field and every alternative of the type."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Required, NotRequired, Annotated):
        return examples(inner[0], within)
    if origin in (Union, types.UnionType):
        return [value for each in inner for value in examples(each, within)]
    if origin is Literal:
        return list(inner)
    if origin is dict:
        return [{}]
    if isinstance(origin, type) and issubclass(origin, collections.abc.Iterable):
        return [[value] for value in examples(inner[0], within)]
    if not is_typeddict(kind) or kind in within:
        return [PLAIN[kind]] if kind in PLAIN else []
    hints = get_type_hints(kind, include_extras=True)
    found = {
        name: [{"type": "object"}] if name in SCHEMAS else examples(hint, (*within, kind))
        for name, hint in hints.items()
    }
    needed = [n for n, hint in hints.items() if get_origin(hint) is Required or n == "type"]
    least = {name: found[name][0] for name in needed if found[name]}
    return [least, *(least | {name: value} for name in found for value in found[name])]


def refusals(parse, kind, base, history=None):
    config, found, count = IngressConfig.parse({}), set(), 0
    for name, hint in get_type_hints(kind, include_extras=True).items():
        for value in examples(hint):
            if name == history and isinstance(value, list):
                value = [*user("Earlier"), *value, *user("Now")]
            count += 1
            try:
                parse(Fields(base | {name: value}), config)
            except BadRequest as error:
                found.add(error.message)
    assert count > len(kind.__annotations__)
    return found


FUNCTION = {"name": "x"}
CASES = {
    "chat": (
        chat.parse,
        CompletionCreateParamsBase,
        {"messages": user("Hi"), "logprobs": True, "tools": [{"function": FUNCTION}]},
        "messages",
    ),
    "text": (
        completions.parse,
        completion_create_params.CompletionCreateParamsBase,
        {"prompt": "Hi"},
    ),
    "responses": (
        ResponseRequest.parse,
        ResponseCreateParamsBase,
        {"input": "Hi", "tools": [FUNCTION | {"type": "function"}]},
        "input",
    ),
    "messages": (
        messages.parse,
        MessageCreateParamsBase,
        {"messages": user("Hi"), "max_tokens": 1, "tools": [FUNCTION]},
        "messages",
    ),
}
REFUSED = {
    "chat": ["write text only", "nothing here can block text"],
    "text": [],
    "responses": ["stores nothing", "compact", "runs no built-in tools", "can block text"],
    "messages": ["stores no", "compacts a conversation", "only its own server can read it"],
}
# The types allow these samples, but the providers would refuse them too.
SENSELESS = (
    r"can't be combined with 'tools'|tools\[0\]\.(function\.)?name' is required|not 'custom'"
    r"|image_url' is required|send audio as a data:|which only a message of the"
)


@pytest.mark.parametrize("name", CASES)
def test_only_what_would_make_the_answer_wrong_is_refused(name):
    found = [message for message in refusals(*CASES[name]) if not re.search(SENSELESS, message)]
    assert [text for text in found if not any(why in text for why in REFUSED[name])] == []
    assert [why for why in REFUSED[name] if not any(why in text for text in found)] == []
