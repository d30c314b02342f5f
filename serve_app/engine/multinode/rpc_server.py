"""llama.cpp's RPC server on one of a replica's other nodes. It holds layers for llama-server."""

import asyncio
import logging
import os
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace

from serve_app.engine.build.binary import Binary
from serve_app.engine.build.commands import describe_exit
from serve_app.engine.hardware.pinning import CpuGrant
from serve_app.engine.multinode.layer_split import DeviceMemory, free_memory
from serve_app.engine.multinode.tensor_cache import TensorCache
from serve_app.engine.options.arguments import environment, granted_gpus
from serve_app.engine.options.plan import Plan
from serve_app.engine.process.child import Process
from serve_app.engine.process.diagnosis import with_log
from serve_app.engine.process.log import EngineLog
from serve_app.engine.process.scratch import Scratch
from serve_app.errors import ConfigError, EngineError

logger = logging.getLogger("drover.engine")


class RpcServer:
    """Implements `Peer` on the node that holds the layers. Each `start` makes a new process."""

    def __init__(self, node: str, binary: Binary, grant: CpuGrant) -> None:
        self.node = node
        """The only address that it listens on."""
        self._binary, self._grant = binary, grant
        self._process: Process | None = None
        self._cache: TensorCache | None = None
        self._cleanup = ExitStack()
        self._lock = asyncio.Lock()

    async def offer(self, plan: Plan) -> list[DeviceMemory]:
        self._binary.tool("rpc-server")
        if self._binary.build != plan.binary.build:
            raise ConfigError(
                f"llama.cpp is {self._binary.build} here ({self._binary.path}), but "
                f"{plan.binary.build} on the first node. All nodes need the same build: install "
                "one everywhere, and name it in DROVER_LLAMA_SERVER"
            )
        await self.stop()
        plan = self._local_plan(plan)
        gpus = await asyncio.to_thread(granted_gpus, plan)
        return await asyncio.to_thread(free_memory, self.node, plan, gpus)

    async def start(self, plan: Plan, names: list[str], expected: int) -> tuple[str, int]:
        async with self._lock:
            await self._stop()
            try:
                return await self._start(self._local_plan(plan), names, expected)
            except OSError as error:
                raise EngineError(f"cannot start the RPC server: {error}") from None

    async def loaded(self) -> None:
        async with self._lock:
            if self._cache:
                with suppress(OSError):
                    await asyncio.to_thread(self._cache.confirm)

    async def ended(self) -> str:
        if not (process := self._process):
            return ""
        code = await asyncio.shield(process.exited)
        return f"its RPC server {describe_exit(code)}" if process is self._process else ""

    async def cpu_seconds(self) -> float:
        return self._process.cpu_seconds() if self._process else 0.0

    async def stop(self) -> None:
        async with self._lock:
            await self._stop()

    def _local_plan(self, plan: Plan) -> Plan:
        grant = self._grant
        config = plan.config.model_copy(update={"engine_args": ()})  # Only for llama-server.
        return replace(
            plan, binary=self._binary, config=config, threads=grant.threads, cores=grant.cores
        )

    async def _start(self, plan: Plan, names: list[str], expected: int) -> tuple[str, int]:
        env = environment(plan, os.environ)
        options = ["--threads", str(plan.threads), "--device", ",".join(names)]
        host, port = await asyncio.to_thread(_free_port, self.node)
        try:
            # Nodes may share DROVER_HOME, on a mount where they can't see each other's locks.
            name = f"{plan.content_id}-{self.node}"
            self._cache = await asyncio.to_thread(TensorCache, name, expected)
        except OSError as error:
            logger.warning("%s runs without a tensor cache on %s: %s", plan.name, self.node, error)
        else:
            self._cleanup.callback(self._cache.release)
            env["LLAMA_CACHE"] = str(self._cache.path)
            options.append("--cache")
        scratch, log = Scratch(), EngineLog(f"{plan.name} on {self.node}")
        self._cleanup.callback(scratch.remove)
        command = [str(plan.binary.tool("rpc-server")), "--host", host, "--port", str(port)]
        process = self._process = Process([*command, *options], env, plan.cores, scratch.path, log)
        try:
            async with asyncio.timeout(plan.config.stall_timeout_s):
                while not process.listens(port):
                    if (await asyncio.wait([process.exited], timeout=0.02))[0]:
                        what = f"{describe_exit(process.exited.result())} at its start"
                        raise EngineError(with_log(f"the RPC server {what}", log.tail()))
        except TimeoutError:
            what = "the RPC server did not begin to listen within `stall_timeout_s`"
            raise EngineError(with_log(what, log.tail())) from None
        log.serving = True
        return f"{host}:{port}", process.pid

    async def _stop(self) -> None:
        process, self._process, self._cache = self._process, None, None
        with self._cleanup:
            if process:
                await process.stop(0)


def _free_port(address: str) -> tuple[str, int]:
    with socket.socket() as probe:
        with suppress(socket.gaierror):
            probe.bind((address, 0))
        host, port = probe.getsockname()
    if host == "0.0.0.0":
        raise ConfigError(
            f"llama.cpp's RPC server needs one IPv4 address, and Ray knows this node as {address}; "
            "start Ray there with --node-ip-address"
        )
    return host, port
