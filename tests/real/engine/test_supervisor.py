import asyncio
import json
import os
import re

import numpy as np
import psutil
import pytest
from gguf import GGUFWriter

from serve_app.engine.options.user_args import check_engine_args, refused_variable
from serve_app.errors import ConfigError, EngineError
from tests.support import assets
from tests.support.engines import (
    ask,
    cached,
    chat,
    content,
    fake_binary,
    get,
    make_plan,
    metric,
    post,
    raw,
    running,
    until,
    until_state,
    until_working,
)

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
TOOLS_TEMPLATE = """{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", \
"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def story(tokens, animal="fox"):
    return f"The {animal} ran over the hill and far away. " * (tokens // 10)


@pytest.mark.parametrize("build", [*assets.BUILDS, "fake"])
async def test_the_contract_that_the_fake_shares(build, chat_gguf, tmp_path):
    binary = fake_binary(tmp_path) if build == "fake" else assets.binary(build)
    plan = make_plan(binary, chat_gguf, slots=2, context=256, engine_args="--no-mmap -fa")
    async with running(plan) as supervisor:
        facts = supervisor.facts
        assert (facts.context, facts.slots, facts.vocab_size > 30000) == (256, 2, True)
        assert not (facts.tools or facts.infill or facts.vision)

        whole = await ask(supervisor, chat("Tell me a story.", max_tokens=4))
        assert (whole["object"], whole["model"]) == ("chat.completion", "m")
        assert whole["choices"][0]["finish_reason"] == "length"
        assert whole["usage"]["completion_tokens"] == whole["timings"]["predicted_n"] == 4

        options = {"stream": True, "stream_options": {"include_usage": True}}
        events = await ask(supervisor, chat("Tell me a story.", max_tokens=4, **options))
        assert events[0]["choices"][0]["delta"]["role"] == "assistant"
        assert len(content(events).split()) > 1
        assert (events[-1]["choices"], events[-1]["usage"]["completion_tokens"]) == ([], 4)
        assert events[-1]["timings"]["cache_n"] == whole["usage"]["prompt_tokens"] - 1

        for stream in (False, True):
            more = content(await ask(supervisor, chat("Go on.", "Once upon", stream=stream)))
            assert more.startswith("Once upon") != stream, "only a whole reply repeats a prefill"
            assert more.removeprefix("Once upon")

        request = {"prompt": "One, two", "max_tokens": 2, "ignore_eos": True, "stream": True}
        events = await ask(supervisor, post("/v1/completions", request))
        assert events[-1]["object"] == "text_completion"
        assert events[-1]["usage"]["completion_tokens"] == 2

        status, body = await raw(supervisor, chat(story(400), stream=True))
        error = json.loads(body)["error"]
        assert (status, error["type"], error["n_ctx"]) == (400, "exceed_context_size_error", 256)
        assert await metric(supervisor, "n_decode_total") > 10

        # More at once than the engine's listen queue holds, and a body past the socket's buffer.
        calls = [post("/tokenize", {"content": "a b"}, slots=0)] * 60
        calls.append(post("/tokenize", {"content": "a b", "more": "x" * 2**22}, slots=0))
        replies = await asyncio.gather(*(ask(supervisor, call) for call in calls))
        assert {len(reply["tokens"]) for reply in replies} == {2}


async def test_a_call_cancelled_during_its_prompt_stops_the_prompt(each_engine, chat_gguf):
    plan = make_plan(each_engine, chat_gguf, slots=1, context=4096, engine_args="-b 64")
    async with running(plan) as supervisor:
        task = asyncio.create_task(raw(supervisor, chat(story(3900), stream=True)))
        await until_working(supervisor, 1)
        task.cancel()
        await until(lambda: supervisor.snapshot().busy == 0)
        await until_working(supervisor, 0)
        assert await metric(supervisor, "n_decode_total") < 3900 / 64
        assert supervisor.snapshot().restarts == 0


@pytest.mark.parametrize("moment", ["before its first token", "mid-reply"])
async def test_a_cancelled_stream_frees_its_slot_beside_a_running_one(
    each_engine, chat_gguf, moment
):
    plan = make_plan(each_engine, chat_gguf, slots=2, context=4096, engine_args="-b 16")
    async with running(plan) as supervisor:
        other = asyncio.create_task(raw(supervisor, chat("Go.", stream=True, **ENDLESS)))
        await until_working(supervisor, 1)
        if moment == "mid-reply":
            async with supervisor.call(chat("Go on.", stream=True, **ENDLESS)) as (_, body):
                await anext(aiter(body))
        else:
            call = chat(story(100), stream=True, max_tokens=3000, ignore_eos=True)
            task = asyncio.create_task(raw(supervisor, call))
            await until_working(supervisor, 2)
            task.cancel()
        await until(lambda: supervisor.snapshot().busy == 1)
        await until_working(supervisor, 1)
        assert await ask(supervisor, chat("Is the slot free?"))
        assert not other.done()
        assert await metric(supervisor, "n_decode_total") < 3000, "it did not run to its end"
        other.cancel()
        await until_working(supervisor, 0)
        assert (supervisor.snapshot().busy, supervisor.snapshot().restarts) == (0, 0)


async def test_a_started_engine_has_already_run_a_prompt_and_decode_steps(engine, chat_gguf):
    async with running(make_plan(engine, chat_gguf)) as supervisor:
        assert await metric(supervisor, "prompt_tokens_total") > 1
        assert await metric(supervisor, "tokens_predicted_total") > 1


async def test_every_slot_starts_with_the_warmup_prompt_and_every_thread_is_pinned(
    each_engine, chat_gguf
):
    core = max(os.sched_getaffinity(0))
    plan = make_plan(each_engine, chat_gguf, slots=3, warmup=story(80), plan={"cores": (core,)})
    async with running(plan) as supervisor:
        assert await metric(supervisor, "prompt_tokens_total") < 2 * 80, "it is computed once"
        calls = [chat(f"Why {n}?", system=story(80), id_slot=n) for n in range(3)]
        assert min([await cached(supervisor, call) for call in calls]) >= 80
        threads = psutil.Process(supervisor.snapshot().pid).threads()
        assert {frozenset(os.sched_getaffinity(t.id)) for t in threads} == {frozenset({core})}


@pytest.mark.parametrize(("build", "tokens"), [("default", 2000), ("conda-forge", 100)])
async def test_a_conversation_outlives_its_engine(build, tokens, chat_gguf, tmp_path):
    store = {"dir": str(tmp_path), "min_tokens": 64}
    config = {"slots": 2, "context": 2304, "kv_store": store, "sleep_after_s": 0.2}
    plan, turns = make_plan(assets.binary(build), chat_gguf, **config), [story(tokens)]

    async def talk(supervisor):
        reply = await ask(supervisor, chat(*turns))
        turns.extend([content(reply), "And then?"])
        return reply["timings"]

    async with running(plan) as supervisor:
        assert (await talk(supervisor))["prompt_n"] >= tokens
        await until_state(supervisor, "asleep")
        assert (await talk(supervisor))["cache_n"] > tokens
    async with running(plan) as supervisor:
        timings = await talk(supervisor)
    assert timings["cache_n"] > tokens
    assert timings["prompt_n"] < 25


async def test_tenants_share_nothing_and_damage_costs_a_recompute(engine, chat_gguf, tmp_path):
    plan = make_plan(engine, chat_gguf, slots=1, kv_store={"dir": str(tmp_path), "min_tokens": 64})
    calls = {name: chat(story(80), call={"tenant": name}) for name in ("ann", "bob")}
    async with running(plan) as supervisor:
        answer = content(await ask(supervisor, calls["ann"]))
    (entry,) = tmp_path.glob("*/*.kv")
    async with running(plan) as supervisor:
        assert await cached(supervisor, calls["bob"]) < 40
    async with running(plan) as supervisor:
        assert await cached(supervisor, calls["ann"]) > 80
    with entry.open("r+b") as file:
        file.seek(100_000)
        file.write(b"\xff" * 1000)
    async with running(plan) as supervisor:
        reply = await ask(supervisor, calls["ann"])
        assert (content(reply), reply["timings"]["cache_n"] < 40) == (answer, True)


async def test_the_ram_cache_still_works_beside_a_store(engine, chat_gguf, tmp_path):
    async with running(make_plan(engine, chat_gguf, slots=1, kv_store=str(tmp_path))) as supervisor:
        calls = [chat("Why?", system=story(60, animal)) for animal in ("fox", "dog", "fox")]
        assert [await cached(supervisor, call) > 60 for call in calls] == [False, False, True]
    assert not list(tmp_path.glob("*/*.kv"))


def write_lora(path, width=576):
    writer = GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.zeros((4, width), np.float32))
    writer.add_tensor("blk.0.attn_q.weight.lora_b", np.zeros((width, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


async def test_draft_lora_and_template_take_effect(each_engine, chat_gguf, tmp_path):
    (template := tmp_path / "tools.jinja").write_text(TOOLS_TEMPLATE, encoding="utf-16")
    files = {"draft": chat_gguf, "loras": (write_lora(tmp_path / "a, b.gguf"),)}
    plan = make_plan(each_engine, chat_gguf, slots=1, chat_template=str(template), plan=files)
    async with running(plan) as supervisor:
        assert supervisor.facts.tools
        request = {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 10, "temperature": 0}
        reply = await ask(supervisor, post("/v1/completions", request))
        assert reply["timings"]["draft_n_accepted"] > 0
        assert str(files["loras"][0]) in (await get(supervisor, "/lora-adapters")).decode()


async def test_a_built_in_template_is_used_by_name(each_engine, chat_gguf):
    async with running(make_plan(each_engine, chat_gguf, chat_template="zephyr")) as supervisor:
        reply = await ask(supervisor, post("/apply-template", json.loads(chat("hi").body), slots=0))
        assert reply["prompt"].startswith("<|user|>\nhi")


async def test_encoders(each_engine, chat_gguf, embed_gguf, rerank_gguf):
    async with running(make_plan(each_engine, embed_gguf, task="embed", context=512)) as supervisor:
        reply = await ask(supervisor, post("/v1/embeddings", {"input": story(500)}))
        assert len(reply["data"][0]["embedding"]) == 384
    plan = make_plan(each_engine, rerank_gguf, task="rerank", context=512)
    async with running(plan) as supervisor:
        request = {"query": "What do foxes eat?", "documents": ["Trains.", "Foxes eat mice."]}
        assert (await ask(supervisor, post("/v1/rerank", request)))["results"][0]["index"] == 1


async def test_an_input_beyond_the_default_batch_is_embedded(engine, chat_gguf):
    plan = make_plan(engine, chat_gguf, task="embed", slots=1, engine_args="--pooling mean")
    async with running(plan) as supervisor:
        reply = await ask(supervisor, post("/v1/embeddings", {"input": story(530)}))
        assert reply["usage"]["prompt_tokens"] > 512


async def test_real_failures_are_explained(each_engine, chat_gguf, embed_gguf, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(embed_gguf.read_bytes()[: 2**23])
    wrong = {"loras": (write_lora(tmp_path / "lora.gguf", width=8),)}
    cases = [
        (tmp_path / "absent.gguf", {}, EngineError, "code 1.*not on this node"),
        (cut, {}, EngineError, "cut off"),
        (chat_gguf, {"engine_args": "-ctk nonsense"}, ConfigError, "check `engine_args`"),
        (chat_gguf, {"chat_template": "{% if %}"}, ConfigError, "chat_template"),
        (chat_gguf, {"plan": wrong}, ConfigError, "`lora`"),
        (chat_gguf, {"plan": {"mmproj": embed_gguf}}, EngineError, "`mmproj`"),
        (chat_gguf, {"task": "embed"}, ConfigError, "--pooling"),
        (embed_gguf, {"task": "embed", "context": 1024}, ConfigError, "trained for 512"),
    ]
    for weights, config, kind, words in cases:
        plan = make_plan(each_engine, weights, **{"slots": 1, "context": 256} | config)
        with pytest.raises(kind, match=words):
            async with running(plan):
                pass


def test_every_form_of_a_refused_flag_is_refused(each_engine):
    def refused(flag):
        try:
            check_engine_args([flag])
        except ConfigError:
            return True
        return False

    entries = re.split(r"(?m)^(?=--?[A-Za-z])", each_engine.help)[1:]
    flagged = [(entry.split()[0].rstrip(","), entry) for entry in entries]
    checked = [(flag, entry) for flag, entry in flagged if refused(flag)]
    assert len(checked) > 40
    for flag, entry in checked:
        assert all(refused(f) or "no-" in f for f in each_engine.flags[flag]), flag
        for variable in re.findall(r"\(env: (LLAMA\w+)\)", entry):
            assert refused_variable(variable), variable
    assert all(refused(flag) for flag, entry in flagged if "untrusted environments" in entry)
