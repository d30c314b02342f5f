"""Writes unfinished tool calls back in the model's own form, so that it can go on with them.

The engine sends calls only as JSON, and templates have many forms. So the template is given calls
that hold marks, and what was sent takes the marks' places.
"""

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from serve_app.api.body import Json
from serve_app.api.generation.sent import Sent, SentCall

Render = Callable[[list[Json]], Awaitable[str]]
"""Gives the prompt for these messages."""

_QUESTION = {"role": "user", "content": "Go on."}
_TEXT, _MORE = "drovertext", "drovermore"
_JSON_MARK = re.compile(rf'\{{\s*"{_MORE}"\s*:\s*"(\d+)"\s*\}}')
_FIRST_VALUE_MARK = 734_019_000
_VALUE_MARK = re.compile(r"734019\d{3}")
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_DECODER = json.JSONDecoder(strict=False)


async def prefill(sent: Sent, render: Render) -> Json:
    """An assistant message that ends where the calls were cut. Raises ValueError if it can't."""
    marked: list[Json] = [{_MORE: str(index)} for index in range(len(sent.calls))]
    template = _Template(render, "content", sent.calls)
    if sent.reasoning and not sent.content:
        # Some templates go from reasoning to a call with no place for content in between.
        thinking = _Template(render, "reasoning_content", sent.calls)
        template = thinking if _TEXT in await thinking.prompt(marked) else template
    form = await template.calls_with(marked)
    marks = list(_JSON_MARK.finditer(form))
    if not marks:
        calls = await _tagged(template)
    elif len(marks) == len(sent.calls):
        calls = _JSON_MARK.sub(lambda m: sent.calls[int(m[1])].arguments, form[: marks[-1].end()])
        # A space belongs to the token after it.
        calls = calls if sent.calls[-1].arguments else calls.rstrip(" ")
    else:
        raise ValueError("the template leaves out calls")
    message = {"role": "assistant", "content": sent.content, "reasoning_content": sent.reasoning}
    text = message[template.field].rstrip()
    return message | {template.field: text + calls if text else calls.lstrip()}


async def has_tags(name: str, render: Render) -> bool:
    """Whether the template writes a call's arguments in some other form than JSON."""
    # Some templates take only ids of nine characters.
    template = _Template(render, "content", [SentCall("123456789", name, "")])
    prompt = await template.prompt([{_MORE: "0"}])
    return _MORE in prompt and not _JSON_MARK.search(prompt)


@dataclass(frozen=True, slots=True)
class _Template:
    render: Render
    field: str
    """The text that the calls follow."""
    calls: list[SentCall]

    async def prompt(self, arguments: list[Json]) -> str:
        """With more arguments than calls, the last call is made again."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(given)},
            }
            for call, given in zip([*self.calls, self.calls[-1]], arguments, strict=False)
        ]
        reply = {"role": "assistant", "content": "", "tool_calls": calls, self.field: _TEXT}
        # The engine would take a final assistant message for a prefill.
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "Done."} for c in calls]
        return await self.render([_QUESTION, reply, *results])

    async def calls_with(self, arguments: list[Json]) -> str:
        """The prompt from the end of the reply's text."""
        prompt = await self.prompt(arguments)
        if _TEXT in prompt:
            return prompt.partition(_TEXT)[2]
        return prompt.removeprefix(_shared_start(prompt, await self.render([_QUESTION])))


async def _tagged(template: _Template) -> str:
    """For templates that give each argument a tag of its own, with strings as they are."""
    texts: dict[str, str] = {}
    marked: list[Json] = []
    for call in template.calls:
        values, rest = _values(call.arguments)
        marked.append({})
        for key, (text, is_string) in values.items():
            mark = _FIRST_VALUE_MARK + len(texts)
            texts[str(mark)], marked[-1][key] = text, str(mark) if is_string else mark
    form = await template.calls_with(marked)
    if rest is None:
        form = "".join(form.partition(str(mark))[:2])
    else:
        # The calls have got as far as they are the same with and without something more.
        more = [{_MORE: ""}] if "}" in rest else [marked.pop() | {_MORE: ""}]
        if _MORE not in (longer := await template.calls_with(marked + more)):
            raise ValueError("the template leaves out calls")
        form = re.sub(r"<[^<>]*\Z", "", _shared_start(form, longer))
    if sorted(_VALUE_MARK.findall(form)) != list(texts):
        raise ValueError("the template reorders or changes arguments")
    return _VALUE_MARK.sub(lambda found: texts[found[0]], form)


def _values(arguments: str) -> tuple[dict[str, tuple[str, bool]], str | None]:
    """Each argument's text and whether it is a string, and what follows the last if it is whole."""
    values: dict[str, tuple[str, bool]] = {}
    end = 0
    while key := _KEY.match(arguments, end):
        start, is_string = key.end(), arguments.startswith('"', key.end())
        try:
            end = _DECODER.raw_decode(arguments, start)[1]
            # A number may go on.
            whole, text = is_string or end < len(arguments), arguments[start:end]
        except ValueError:
            whole, text = False, arguments[start:] + '"' * is_string
        values[_DECODER.decode(key[1])] = _DECODER.decode(text) if is_string else text, is_string
        if not whole:
            return values, None
    return values, arguments[end:]


def _shared_start(one: str, other: str) -> str:
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differences, len(other))]
