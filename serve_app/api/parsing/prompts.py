"""Text prompts: strings, token arrays, or several of either."""

from typing import Any

from serve_app.api.parsing.fields import Fields

Prompt = str | list[Any]


def read_prompts(fields: Fields, most: int) -> list[Prompt]:
    value = fields.need("prompt")
    several = isinstance(value, list) and not any(type(item) is int for item in value)
    prompts = fields.array("prompt", most) if several else [value]
    if not all(map(is_prompt, prompts)):
        raise fields.bad("prompt", "must be a string, an array of tokens, or an array of either")
    # Given an empty prompt, some builds report the previous request's figures.
    if not prompts or not all(prompts):
        raise fields.bad("prompt", "must not be empty")
    return prompts


def is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return set(map(type, value)) <= {int, str}
    return isinstance(value, str)
