import asyncio
import json
from pathlib import Path

import jinja2
import pytest

from serve_app.api.generation.call_text import prefill
from serve_app.api.generation.sent import Sent, SentCall

TEMPLATES = Path(__file__).parents[2] / "real" / "api"
PLAIN, TAGGED = ((TEMPLATES / f"{name}.jinja").read_text() for name in ("tools", "tagged"))
NO_TEXT_BESIDE_CALLS = PLAIN.replace(
    "(message.content or '')", "('' if message.tool_calls else 'x')"
)
OPENING = '<tool_call>\n{"name": "f", "arguments":'
FUNCTION = "<tool_call>\n<function=f>\n"
FIRST = FUNCTION + '<parameter=a>\nx "y"\nz\n</parameter>\n'


def written(template, *arguments, **texts):
    async def render(messages):
        for call in (call for m in messages for call in m.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        environment = jinja2.Environment()
        environment.filters["tojson"] = json.dumps
        return environment.from_string(template).render(
            messages=messages, add_generation_prompt=True
        )

    calls = [SentCall(f"id{n}", "f", text) for n, text in enumerate(arguments)]
    return asyncio.run(prefill(Sent(**texts, calls=calls), render))


@pytest.mark.parametrize("template", [PLAIN, NO_TEXT_BESIDE_CALLS])
def test_json_arguments_are_kept_to_the_letter(template):
    assert written(template, "")["content"] == OPENING
    cut = '{ "a":"\\u00e9\\1 \\'
    assert written(template, "{}", cut, content="Sure.\n")["content"] == (
        f"Sure.{OPENING} {{}}}}\n</tool_call>{OPENING} {cut}"
    )


def test_calls_follow_the_last_text():
    message = written(PLAIN, "{", reasoning="Hm.\n")
    assert message["reasoning_content"] == f"Hm.\n</think>\n\n{OPENING} {{"
    assert message["content"] == ""
    message = written(PLAIN, "{", reasoning="Hm.\n", content="So")
    assert (message["reasoning_content"], message["content"]) == ("Hm.\n", f"So{OPENING} {{")
    assert written(TAGGED, "", reasoning="Hm.")["content"] == FUNCTION


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("{", FUNCTION),
        ('{"a":"', FUNCTION + "<parameter=a>\n"),
        (r'{"a":"x \"y\"\nz', FUNCTION + '<parameter=a>\nx "y"\nz'),
        (r'{"a":"x \"y\"\nz"', FIRST),
        (r'{"a":"x \"y\"\nz","b":', FIRST + "<parameter=b>\n"),
        (r'{"a":"x \"y\"\nz","b":1', FIRST + "<parameter=b>\n1"),
        (r'{"a":"x \"y\"\nz","b":[{"c" :', FIRST + '<parameter=b>\n[{"c" :'),
        (r'{"a":"x \"y\"\nz"}', FIRST + "</function>\n</tool_call>"),
        ('{"a":"734019001 <b', FUNCTION + "<parameter=a>\n734019001 <b"),
    ],
)
def test_tagged_arguments_end_where_they_were_cut(arguments, text):
    assert written(TAGGED, arguments)["content"] == text
    earlier = FUNCTION + "<parameter=n>\ntrue\n</parameter>\n</function>\n</tool_call>\n"
    assert written(TAGGED, '{"n":true}', arguments)["content"] == earlier + text


@pytest.mark.parametrize(
    "template",
    [
        TAGGED.replace("| items", "| dictsort"),
        TAGGED.replace("message.tool_calls or []", "[]"),
        PLAIN.replace("message.tool_calls or []", "(message.tool_calls or [])[:1]"),
    ],
)
def test_a_template_that_loses_something_is_refused(template):
    with pytest.raises(ValueError, match="template"):
        written(template, "{}", '{"b":"x","a":"y')
