"""The RPC servers behind one llama-server. They start with it, and end with it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Protocol, TypeVar

from serve_app.config.model import ModelConfig
from serve_app.engine.build.binary import Binary, Device
from serve_app.engine.multinode.layer_split import DeviceMemory, free_memory, split
from serve_app.engine.options.plan import Plan
from serve_app.engine.options.user_args import split_options, user_options
from serve_app.errors import ConfigError, DroverError, EngineError

logger = logging.getLogger("drover.engine")
T = TypeVar("T")

_SPLITTING = {"--device", "--n-gpu-layers", "--tensor-split", "--split-mode"}
_LOADING = {"-lm", "--load-mode", "--mmap", "--no-mmap"}
_STOP_S = 10


class Peer(Protocol):
    """One of a replica's nodes after the first. If it is unreachable, calls raise EngineError."""

    node: str

    async def offer(self, plan: Plan) -> list[DeviceMemory]:
        """The free memory of each of its devices. Raises if its build differs from the plan's."""

    async def start(self, plan: Plan, names: list[str], expected: int) -> tuple[str, int]:
        """Serve these devices, for about `expected` bytes of weights. Gives endpoint and pid."""

    async def loaded(self) -> None:
        """Tell it that llama-server has sent it all its weights."""

    async def ended(self) -> str:
        """Wait for the process to end, and say how. Empty if it was stopped."""

    async def cpu_seconds(self) -> float: ...

    async def stop(self) -> None: ...


def check_group(binary: Binary, config: ModelConfig) -> None:
    """Refuse an engine, or `engine_args`, with which a model cannot span nodes."""
    if "--rpc" not in binary.flags:
        raise ConfigError(
            f"`nodes: {config.nodes}` needs llama.cpp's RPC back end, which {binary.path} "
            f"({binary.origin}) was built without; on every node, set DROVER_LLAMA_SERVER to a "
            "build that has it (-DGGML_RPC=ON), such as Debian's or one of llama.cpp's release "
            "archives"
        )
    for flag, *_ in split_options(config.engine_args):
        if _SPLITTING & binary.flags.get(flag, {flag}):
            raise ConfigError(
                f"engine_args: {flag} is not allowed with `nodes`: Drover divides the layers"
            )


def group_flags(
    plan: Plan, endpoints: Sequence[str], remote: Sequence[int], gpus: dict[str, int]
) -> tuple[str, ...]:
    """llama-server's flags, given the blocks for each remote device and for each local GPU."""
    shares = {f"RPC{index}": count for index, count in enumerate(remote)} | gpus
    flags: dict[str, str | None] = {
        # --rpc must come first: it creates the devices that --device names.
        "--rpc": ",".join(endpoints),
        "--device": ",".join(shares),
        "--split-mode": "layer",
        "--tensor-split": ",".join(map(str, shares.values())),
        "--n-gpu-layers": str(sum(shares.values())),
        "--fit": "off",
    }
    if not _LOADING & {option[0] for option in user_options(plan.binary, plan.config.engine_args)}:
        # A mapped file would be read in whole, the other nodes' layers too.
        modern = "--load-mode" in plan.binary.flags
        flags |= {"--load-mode": "none"} if modern else {"--no-mmap": None}
    if plan.draft:
        flags["--device-draft"] = ",".join(gpus) or "none"
    if plan.mmproj and not gpus:
        flags["--no-mmproj-offload"] = None
    known = [option for option in flags.items() if option[0] in plan.binary.flags]
    return tuple(word for option in known for word in option if word is not None)


class RpcGroup:
    def __init__(self, plan: Plan, peers: Sequence[Peer], fail: Callable[[str], None]) -> None:
        self._plan, self._peers, self._fail = plan, peers, fail
        self.pids: list[int | None] = [None] * len(peers)
        self.lost = ""
        """Which peer was lost first, and how. Empty while none is."""
        self._exit_watchers: list[asyncio.Task[None]] = []

    async def start(self, gpus: Sequence[Device]) -> tuple[str, ...]:
        """Divide the model and start the peers. Returns llama-server's further arguments."""
        plan = self._plan
        check_group(plan.binary, plan.config)
        offers = await self._gather([peer.offer(plan) for peer in self._peers])
        own = await asyncio.to_thread(free_memory, "the first node", plan, gpus)
        others = [memory for offer in offers for memory in offer]
        local, remote = split(plan, own, others)
        shares = zip([*own, *others], [*local, *remote], strict=True)
        words = ", ".join(f"{count} on {each.node} ({each.device})" for each, count in shares)
        logger.info("%s: layers, counting the output as one: %s", plan.name, words)

        counts, starts = iter(remote), []
        for peer, offer in zip(self._peers, offers, strict=True):
            expected = plan.weights_bytes * sum(islice(counts, len(offer))) // (plan.layers + 1)
            starts.append(peer.start(plan, [memory.device for memory in offer], expected))
        started = await self._gather(starts)
        self.pids = [pid for _, pid in started]
        self._exit_watchers = [asyncio.create_task(self._watch(n)) for n in range(len(started))]
        on_gpus = {device.name: count for device, count in zip(gpus, local, strict=False)}
        return group_flags(plan, [endpoint for endpoint, _ in started], remote, on_gpus)

    async def loaded(self) -> None:
        await self._gather([peer.loaded() for peer in self._peers])

    async def cpu_seconds(self) -> float:
        return sum(await self._gather([peer.cpu_seconds() for peer in self._peers]))

    async def stop(self) -> None:
        # An unreachable peer's RPC server ends when the actor that started it does.
        with suppress(DroverError, TimeoutError):
            async with asyncio.timeout(_STOP_S):
                await self._gather([peer.stop() for peer in self._peers])
        for watcher in self._exit_watchers:
            watcher.cancel()
        self.pids = [None] * len(self._peers)

    async def _watch(self, index: int) -> None:
        peer = self._peers[index]
        try:
            how = await peer.ended()
        except EngineError as error:
            how = error.message
        self.pids[index] = None
        if how:
            self.lost = self.lost or f"lost its member on {peer.node}: {how}"
            logger.error("%s lost its member on %s: %s", self._plan.name, peer.node, how)
            self._fail(self.lost)

    async def _gather(self, calls: Sequence[Awaitable[T]]) -> list[T]:
        """Await one call for each peer. All run to their end, then the first error is raised."""
        results = []
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        for peer, outcome in zip(self._peers, outcomes, strict=True):
            if isinstance(outcome, DroverError):
                raise type(outcome)(f"{self._plan.name}, on node {peer.node}: {outcome.message}")
            if isinstance(outcome, BaseException):
                raise outcome
            results.append(outcome)
        return results
