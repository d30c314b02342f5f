"""Warms up a new engine, so that its first request is as fast as later ones."""

import asyncio
from dataclasses import dataclass
from typing import Any

import orjson

from serve_app.engine.prompt_cache.slot_manager import SlotManager
from serve_app.engine.server import Engine
from serve_app.errors import ConfigError, EngineError

_CHAT = "/v1/chat/completions"
_SENTENCE = "Count the sheep in the field. "


@dataclass(frozen=True, slots=True)
class Measured:
    prompt_rate: float | None = None
    """In tokens per second."""
    answers_while_computing: bool = False
    """Whether the engine answers /metrics in the middle of a batch."""


class _Refused(Exception):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"{status} {body[:400].decode(errors='replace')}")


async def warm_up(engine: Engine, context: int) -> Measured:
    """Run a prompt batch and some decode steps."""
    plan = engine.plan
    # A GPU chooses other kernels for a large batch; on a CPU it would only delay the start.
    text = _SENTENCE * (max(1, min(context, 1024) // 20) if plan.config.gpus else 1)
    try:
        if plan.task != "generate":
            await _encode(engine, text)
            return Measured()
        asking = asyncio.create_task(_answer_within_a_batch(engine))
        try:
            reply = await _generate(engine, text)
            answers = asking.done() and asking.result()
        finally:
            asking.cancel()
    except _Refused as error:
        if "pooling" in str(error).lower():
            raise ConfigError(
                f"{plan.name} has no pooling for task: {plan.task}; check `task`, or add "
                f"`--pooling mean` (or cls, last) to `engine_args`. The engine said: {error}"
            ) from None
        raise EngineError(f"the engine for {plan.name} failed its warm-up: {error}") from None
    return Measured(reply.get("timings", {}).get("prompt_per_second"), answers)


async def _answer_within_a_batch(engine: Engine) -> bool:
    """Asks until the engine has given the same count of batches three times while it works."""
    last, repeats = None, 0
    while repeats < 2:
        await asyncio.sleep(0.002)
        if not (progress := await engine.progress()):
            return False
        last, repeats = progress, repeats + 1 if progress.processing and progress == last else 0
    return True


async def cache_prompts(engine: Engine, manager: SlotManager | None) -> None:
    """Put the config's `warmup` prompts in the engine's cache, sharing the slots among them."""
    prompts, slots = engine.plan.config.warmup, engine.plan.config.slots
    for index, prompt in enumerate(prompts):
        try:
            if engine.plan.task != "generate":
                await _encode(engine, prompt)
            elif len(prompts) <= slots:
                await _fill_slots(engine, manager, prompt, range(index, slots, len(prompts)))
            elif manager:
                await _fill_slots(engine, manager, prompt, range(index % slots, slots, slots))
            else:
                # With no slot named, the engine keeps the prompts that it evicts in its RAM cache.
                await _post(engine, _CHAT, _chat(prompt))
        except _Refused as error:
            raise ConfigError(f"warmup.{index}: {engine.plan.name} refused it: {error}") from None


async def _fill_slots(
    engine: Engine, manager: SlotManager | None, prompt: str, slots: range
) -> None:
    """Compute the prompt at most once, and copy it to the other slots."""
    first, copy = slots[0], "warmup.slot"
    if manager:
        await manager.restore_warmup(first, prompt)
    for slot in slots:
        if slot != first:
            await engine.slot_action(slot, "restore", copy)
        # Where a copy does not work, as with some attention types, this computes it again.
        timings = (await _post(engine, _CHAT, _chat(prompt) | {"id_slot": slot})).get("timings", {})
        if manager:
            cached, computed = timings.get("cache_n", 0), timings.get("prompt_n", 0)
            await manager.record_warmup(slot, prompt, cached, cached + computed)
        if slot == first and len(slots) > 1:
            await engine.slot_action(slot, "save", copy)
    (engine.folder / copy).unlink(missing_ok=True)


def _chat(system: str) -> dict[str, Any]:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello"}]
    return {"messages": messages, "max_tokens": 1}


async def _generate(engine: Engine, text: str) -> Any:
    steps = {"max_tokens": 3, "ignore_eos": True}
    try:
        return await _post(engine, _CHAT, {"messages": [{"role": "user", "content": text}]} | steps)
    except _Refused as error:
        if engine.plan.config.chat_template:
            raise ConfigError(f"chat_template: it fails on a one-message chat: {error}") from None
    # A model whose own template does not work can still complete text.
    return await _post(engine, "/v1/completions", {"prompt": text} | steps)


async def _encode(engine: Engine, text: str) -> None:
    if engine.plan.task == "embed":
        await _post(engine, "/v1/embeddings", {"input": text})
    else:
        await _post(engine, "/v1/rerank", {"query": "sheep", "documents": [text]})


async def _post(engine: Engine, path: str, body: dict[str, Any]) -> Any:
    status, reply = await engine.client.fetch(path, body)
    if status != 200:
        raise _Refused(status, reply)
    return orjson.loads(reply)
