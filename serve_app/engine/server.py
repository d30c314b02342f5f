"""One llama-server process, started once and stopped once."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import orjson

from serve_app.engine.build.commands import describe_exit
from serve_app.engine.calls import Facts
from serve_app.engine.multinode.group import Peer, RpcGroup
from serve_app.engine.options.arguments import (
    SOCKET,
    TEMPLATE,
    arguments,
    environment,
    granted_gpus,
    value_of,
)
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.revision import revision
from serve_app.engine.options.template import template_source
from serve_app.engine.options.user_args import split_options
from serve_app.engine.process.child import Process
from serve_app.engine.process.client import Client, Exchange
from serve_app.engine.process.diagnosis import start_failure, with_log
from serve_app.engine.process.log import EngineLog
from serve_app.engine.process.scratch import Scratch
from serve_app.errors import ConfigError, DroverError, EngineError, EngineLost

_GRACE_S = 3.0
_VERBOSE = {"-v", "--verbose", "--log-verbose", "-lv", "--verbosity", "--log-verbosity"}
_TEMPLATE_PROPS = ("chat_template", "chat_template_caps", "bos_token", "eos_token")
_PROGRESS = re.compile(rb"^llamacpp:(n_decode_total|requests_processing) (\S+)", re.MULTILINE)


class Progress(NamedTuple):
    batches: bytes
    """The count of decoded batches, as the engine writes it."""
    processing: bool


class Engine:
    def __init__(self, plan: Plan, peers: Sequence[Peer] = ()) -> None:
        self.plan = plan
        self.failed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gets the reason as soon as the engine has exited, stalled or been stopped."""
        self.process: Process | None = None
        self.group = RpcGroup(plan, peers, self.fail) if peers else None
        self.exchanges: set[Exchange] = set()
        """The calls that it is working on."""
        self.slot_actions = 0
        """Saves and restores that are under way."""
        self._args: list[str] = []
        flags = {option[0] for option in split_options(plan.config.engine_args)}
        quiet = value_of(plan.config.engine_args, *_VERBOSE) in ("0", "1", "2")
        self.log = EngineLog(plan.name, verbose=bool(flags & _VERBOSE) and not quiet)
        try:
            self._scratch = Scratch()
        except OSError as error:
            raise EngineError(f"cannot make a folder for the engine: {error}; set TMPDIR") from None
        self.folder = self._scratch.path
        self.client = Client(str(self.folder / SOCKET))

    async def start(self) -> Facts:
        """Start the process, wait for the model to load, and check its slots and context."""
        plan = self.plan
        try:
            await asyncio.to_thread(self._prepare)
            if self.group:
                gpus = await asyncio.to_thread(granted_gpus, plan)  # For what is free now.
                plan = replace(plan, extra_args=await self.group.start(gpus) + plan.extra_args)
            self._args = await asyncio.to_thread(arguments, plan, self.folder)
            if self.failed.done():
                raise EngineLost("the engine was stopped")
            command, env = [str(plan.binary.path), *self._args], environment(plan, os.environ)
            self.process = Process(command, env, plan.cores, self.folder, self.log)
        except OSError as error:
            raise EngineError(f"cannot start {plan.binary.path}: {error}") from None
        self.process.exited.add_done_callback(lambda done: self.fail(describe_exit(done.result())))
        await self._wait_until_loaded()
        if self.group:
            await self.group.loaded()
        return await self._read_facts()

    async def explain_failed_start(self, error: Exception) -> DroverError:
        """The error to show when the engine died or timed out while it was starting."""
        process = None if isinstance(error, TimeoutError) else self.process
        if process:
            await asyncio.wait([process.exited], timeout=1)
        if self.group and self.group.lost:
            return EngineError(f"the engine for {self.plan.name} {self.group.lost}")
        if process and process.exited.done():
            code = process.exited.result()
            return await asyncio.to_thread(start_failure, self.plan, code, self.log.tail())
        config = self.plan.config
        late = f"was not ready after {config.load_timeout_s:g} s; raise `load_timeout_s`"
        what = late if isinstance(error, TimeoutError) else f"failed while starting: {error}"
        return EngineError(with_log(f"the engine for {self.plan.name} {what}", self.log.tail()))

    def exchange(self, on_end: Callable[[Exchange], None]) -> Exchange:
        """A new exchange, which the watchdog sees and which ends when the engine is stopped."""
        exchange = Exchange(on_end)
        exchange.on_end(self.exchanges.discard)
        self.exchanges.add(exchange)
        return exchange

    async def get_json(self, path: str) -> Any:
        return orjson.loads((await self.client.fetch(path))[1])

    async def slot_action(self, slot: int, action: str, name: str) -> tuple[int, bytes]:
        """Save a slot to a file in the engine's folder, or restore it from one."""
        self.slot_actions += 1
        try:
            return await self.client.fetch(f"/slots/{slot}?action={action}", {"filename": name})
        finally:
            self.slot_actions -= 1

    async def progress(self) -> Progress | None:
        """The engine's loop answers this, so it waits for as long as that is held up."""
        with suppress(EngineLost, KeyError, ValueError):
            found = dict(_PROGRESS.findall((await self.client.fetch("/metrics"))[1]))
            return Progress(found[b"n_decode_total"], float(found[b"requests_processing"]) > 0)
        return None

    async def cpu_seconds(self) -> float:
        """The CPU time of llama-server and its RPC servers, since it idles while they compute."""
        own = self.process.cpu_seconds() if self.process else 0.0
        return own + (await self.group.cpu_seconds() if self.group else 0.0)

    def batch_size(self) -> int:
        size = value_of(self._args, "-b", "--batch-size")
        return int(size) if size and size.isdigit() else 2048

    def fail(self, reason: str) -> None:
        if not self.failed.done():
            self.failed.set_result(reason)

    async def stop(self, *, graceful: bool = True) -> None:
        self.fail("was stopped")
        for exchange in list(self.exchanges):
            exchange.close()
        try:
            if self.process:
                await self.process.stop(_GRACE_S if graceful else 0)
        finally:
            self._scratch.remove()
            if self.group:
                await self.group.stop()

    def _prepare(self) -> None:
        plan = self.plan
        if text := template_source(plan.binary, plan.config.chat_template):
            self._scratch.write(TEMPLATE, text)

    async def _wait_until_loaded(self) -> None:
        began = time.monotonic()
        while not self.failed.done():
            with suppress(EngineLost):
                if (await self.client.fetch("/health"))[0] == 200:
                    return
            # A call may be waiting for this, so poll often at first, then less and less.
            pause = min(0.25, max(0.005, (time.monotonic() - began) / 50))
            await asyncio.wait([self.failed], timeout=pause)
        raise EngineLost(f"the engine {self.failed.result()}")

    async def _read_facts(self) -> Facts:
        plan = self.plan
        try:
            props = await self.get_json("/props")
            context = props["default_generation_settings"]["n_ctx"]
            slots = props["total_slots"]
            meta = (await self.get_json("/v1/models"))["data"][0]["meta"]
            vocab_size = meta["n_vocab"]
        except (LookupError, TypeError, ValueError):
            raise ConfigError(
                f"{plan.binary.path} does not describe its model as llama-server does; "
                "point DROVER_LLAMA_SERVER at a recent build"
            ) from None
        usable = plan.context
        if plan.config.total_context is not None:
            # The engine divides the total among the slots. An encoder's input must fit a batch too.
            usable = context if plan.task == "generate" else min(context, usable)
        if context < usable or slots < plan.config.slots:
            raise ConfigError(
                f"{plan.name} asks for {plan.config.slots} slots of {plan.context} tokens, but the "
                f"engine gives {slots} of {context} (the model was trained for "
                f"{meta.get('n_ctx_train')}); lower `context`"
            )
        generates = plan.task == "generate"
        caps = props.get("chat_template_caps", {})
        sampling = props["default_generation_settings"].get("params", {})
        template = {name: props[name] for name in _TEMPLATE_PROPS if generates and name in props}
        return Facts(
            task=plan.task,
            context=usable,
            slots=plan.config.slots,
            vocab_size=vocab_size,
            build=plan.binary.build,
            tools=generates
            and "--no-jinja" not in self._args
            and bool(caps.get("supports_tools") or caps.get("supports_tool_calls")),
            # The engine checks for the model's infill tokens before it looks at the request.
            infill=generates and (await self.client.fetch("/infill", {}))[0] != 501,
            vision=bool(props.get("modalities", {}).get("vision")),
            architecture=plan.architecture,
            quantisation=plan.quantisation,
            parameters=meta.get("n_params", 0),
            size=meta.get("size", 0),
            dimensions=meta.get("n_embd", 0),
            template=template,
            revision=revision(plan, template.get("chat_template", "")),
            # The engine's 32-bit numbers have a tail of noise.
            **{
                name: round(sampling[name], 6)
                for name in ("temperature", "top_p")
                if name in sampling
            },
        )
