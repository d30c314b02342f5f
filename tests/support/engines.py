"""Supervisors for tests, and plain ways to talk to them."""

import asyncio
import hashlib
import inspect
import itertools
import json
import re
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil

from serve_app.config.model import ModelConfig
from serve_app.engine.build.binary import probe
from serve_app.engine.calls import Call
from serve_app.engine.options.plan import Plan
from serve_app.engine.process.client import Client
from serve_app.engine.supervisor import Supervisor
from tests.support import fake_engine

CHAT = "/v1/chat/completions"


def fake_binary(folder, **options):
    return probe(fake_engine.launcher(folder, **options), "test")


def make_plan(binary, weights="/models/m.gguf", *, task="generate", plan=None, **config):
    """`config` is the model's args, and `plan` holds further fields of the Plan."""
    config = ModelConfig(source=str(weights), **config)
    fields = {"context": config.context or 1024, "threads": 1, "content_id": "test"} | (plan or {})
    return Plan(binary, config, "m", Path(weights), task, **fields)


@asynccontextmanager
async def running(plan, **options):
    supervisor = Supervisor(plan, **options)
    try:
        await supervisor.start()
        yield supervisor
    finally:
        await supervisor.stop()


def chat(*turns, system=None, call=None, **fields):
    """A call whose turns alternate between user and assistant. `call` holds fields of the Call."""
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": next(roles), "content": text} for text in turns]
    heads = (json.dumps(messages[: n + 1]).encode() for n in range(len(messages)))
    prefixes = tuple(hashlib.sha256(text).hexdigest() for text in heads)
    body = json.dumps({"messages": messages, "max_tokens": 2, "temperature": 0} | fields).encode()
    return Call(CHAT, body, prefixes=prefixes, **(call or {}))


def post(path, body, **fields):
    return Call(path, json.dumps(body).encode(), **fields)


async def raw(supervisor, call):
    async with supervisor.call(call) as (head, body):
        return head.status, b"".join([piece async for piece in body])


async def ask(supervisor, call):
    """The reply, or a stream's events."""
    status, body = await raw(supervisor, call)
    assert status == 200, body
    if not json.loads(call.body).get("stream"):
        return json.loads(body)
    assert body.endswith(b"data: [DONE]\n\n")
    return [json.loads(data) for data in re.findall(rb"(?m)^data: (\{.*)$", body)]


def content(reply):
    if isinstance(reply, dict):
        return reply["choices"][0]["message"]["content"]
    return "".join(c["delta"].get("content") or "" for event in reply for c in event["choices"])


async def cached(supervisor, call):
    reply = await ask(supervisor, call)
    return (reply[-1] if isinstance(reply, list) else reply)["timings"]["cache_n"]


def option(pid, flag):
    argv = psutil.Process(pid).cmdline()
    return argv[argv.index(flag) + 1]


async def get(supervisor, path):
    return (await Client(option(supervisor.snapshot().pid, "--host")).fetch(path))[1]


async def metric(supervisor, name):
    """One of the engine's own counters."""
    text = await get(supervisor, "/metrics")
    return float(re.search(rf"(?m)^llamacpp:{name} (\S+)", text.decode())[1])


async def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (await result if inspect.isawaitable(result := condition()) else result):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.01)


async def until_state(supervisor, state):
    await until(lambda: supervisor.snapshot().state == state)


async def until_working(supervisor, count):
    async def reached():
        return await metric(supervisor, "requests_processing") == count

    await until(reached)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
