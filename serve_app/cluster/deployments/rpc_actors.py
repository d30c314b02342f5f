"""A replica's further nodes: one Ray actor in each further bundle of its placement group."""

import asyncio
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from serve_app.cluster.state import worker
from serve_app.cluster.state.records import EngineProcess
from serve_app.config.model import ModelConfig
from serve_app.engine.hardware.pinning import CLAIMS_FOLDER, claim_cpus
from serve_app.engine.install.find import find_engine
from serve_app.engine.multinode.layer_split import DeviceMemory
from serve_app.engine.multinode.rpc_server import RpcServer
from serve_app.engine.options.plan import Plan
from serve_app.errors import DroverError, EngineError

_ASK_S, _SILENCE_S = 2, 6


class RpcActor:
    """Owns one node's RPC server and cores. Ray ends it with the replica that made it."""

    async def join(self, config: ModelConfig) -> EngineProcess:
        node = worker.node_address()
        try:
            binary = await asyncio.to_thread(find_engine, gpu=config.gpus > 0)
        except EngineError as error:
            raise EngineError(f"on node {node}: {error}") from None
        grant = claim_cpus(
            config.cpus, worker.node_cpus(), CLAIMS_FOLDER, several=not config.single
        )
        self._server = RpcServer(node, binary, grant)
        return EngineProcess(
            node=node,
            node_id=worker.node_id(),
            build=binary.build,
            threads=grant.threads,
            cores=grant.cores,
            gpus=worker.granted_gpus(),
        )

    async def call(self, method: str, *args: Any) -> Any:
        return await getattr(self._server, method)(*args)

    async def live(self) -> None:
        await asyncio.Event().wait()


class RemotePeer:
    """The replica's end of an RpcActor."""

    def __init__(self, config: ModelConfig, bundle: int) -> None:
        group = ray.util.get_current_placement_group()
        if group is None:
            raise EngineError("this replica has no placement group; check `deployments` overrides")
        place = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
        options = {"num_cpus": config.cpus, "num_gpus": config.gpus, "scheduling_strategy": place}
        actor_class: Any = ray.remote(RpcActor)
        self._actor = actor_class.options(**options).remote()
        self._joined = self._actor.join.remote(config)
        self.node = f"{bundle + 1} of {config.nodes}"
        self._death = asyncio.create_task(self._wait_for_death())

    @property
    def lost(self) -> bool:
        """Whether the actor has died. This is known even while the engine sleeps."""
        return self._death.done()

    async def join(self) -> EngineProcess:
        member: EngineProcess = await _result(self._joined)
        self.node = member.node
        return member

    def kill(self) -> None:
        ray.kill(self._actor)

    async def offer(self, plan: Plan) -> list[DeviceMemory]:
        return list(await self._call("offer", plan))

    async def start(self, plan: Plan, names: list[str], expected: int) -> tuple[str, int]:
        endpoint, pid = await self._call("start", plan, names, expected)
        return endpoint, pid

    async def loaded(self) -> None:
        await self._call("loaded")

    async def ended(self) -> str:
        ending = asyncio.create_task(self._call("ended"))
        try:
            # Ray takes a minute to give up on a silent node, and the engine would hang till then.
            while not (await asyncio.wait([ending], timeout=_ASK_S))[0]:
                await asyncio.wait_for(self.cpu_seconds(), _SILENCE_S)
            return str(ending.result())
        except TimeoutError:
            return f"it has been silent for {_SILENCE_S} s"
        finally:
            ending.cancel()

    async def cpu_seconds(self) -> float:
        return float(await self._call("cpu_seconds"))

    async def stop(self) -> None:
        await self._call("stop")

    async def _call(self, method: str, *args: Any) -> Any:
        return await _result(self._actor.call.remote(method, *args))

    async def _wait_for_death(self) -> None:
        with suppress(DroverError):  # It never returns, and `check_health` reports its end.
            await _result(self._actor.live.remote())


def start_rpc_actors(config: ModelConfig, cleanup: ExitStack) -> list[RemotePeer]:
    """Returns at once. The actors start meanwhile, and are kept until `cleanup` closes."""
    peers = []
    for bundle in range(1, config.nodes):
        peers.append(peer := RemotePeer(config, bundle))
        cleanup.callback(peer.kill)
    return peers


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except RayTaskError as error:
        cause = error.cause
        raise cause if isinstance(cause, DroverError) else EngineError(repr(cause)) from None
    except RayError as error:
        raise EngineError(
            f"a member's Ray actor or node is gone ({type(error).__name__})"
        ) from None
