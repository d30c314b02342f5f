"""Grammars that the API would refuse, sent straight to a real engine."""

import asyncio

import pytest

from serve_app.engine.stalls import blame
from serve_app.errors import EngineStalled, Interrupted
from tests.support import assets
from tests.support.engines import ask, chat, make_plan, running, until_state, until_working

ENUM = {"json_schema": {"enum": [f"a {n * 7919**3 % 2**40}" for n in range(10_000)]}}
AMBIGUOUS = {"grammar": 'root ::= a\na ::= [^!] a "x" | [^!] a "y" | [^!] a "z" | "!"'}
TAME = {"grammar": "root ::= [a-z ]+", "ignore_eos": True}
TEMPLATE = """{% for m in messages %}{% if m.content == 'spin' %}{% for a in range(9999) %}\
{% for b in range(9999) %}{% endfor %}{% endfor %}{% endif %}{{ m.content }}{% endfor %}"""


def streamed(text, **fields):
    call = {"streamed": True, "rereads": True}
    return chat(text, call=call, stream=True, return_progress=True, **{"max_tokens": 900} | fields)


@pytest.mark.parametrize(
    ("costly", "beside"), [(ENUM, TAME), (AMBIGUOUS, {"ignore_eos": True})], ids=["enum", "rules"]
)
async def test_a_costly_grammar_fails_alone(each_engine, chat_gguf, costly, beside):
    async with running(make_plan(each_engine, chat_gguf)) as supervisor:
        other = asyncio.create_task(ask(supervisor, streamed("Tell me a story.", **beside)))
        await until_working(supervisor, 1)
        with pytest.raises(EngineStalled, match=f"Simplify its '{next(iter(costly))}'"):
            await ask(supervisor, streamed("Pick one.", **costly))
        with pytest.raises(Interrupted) as lost:
            await other
        assert type(lost.value) is Interrupted, "it is not even a suspect"
        await until_state(supervisor, "ready")
        assert await ask(supervisor, chat("Hi"))


async def test_a_batch_that_is_far_longer_than_the_limit_is_no_stall(
    each_engine, chat_gguf, monkeypatch
):
    monkeypatch.setattr(blame, "ALONE_S", 0.1)
    plan = make_plan(each_engine, chat_gguf, engine_args="-b 1024")
    async with running(plan) as supervisor:
        call = streamed("The fox ran over the hill. " * 110, max_tokens=2, **TAME)
        assert (await ask(supervisor, call))[-1]["timings"]["prompt_n"] > 700
        assert supervisor.snapshot().restarts == 0


async def test_a_template_that_never_ends_is_blamed(chat_gguf, monkeypatch):
    monkeypatch.setattr(blame, "ALONE_S", 0)
    plan = make_plan(assets.binary(), chat_gguf, chat_template=TEMPLATE, stall_timeout_s=2)
    async with running(plan) as supervisor:
        with pytest.raises(EngineStalled, match="Shorten"):
            await ask(supervisor, streamed("spin"))
