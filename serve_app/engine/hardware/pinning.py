"""Give each replica on a host physical cores of its own.

A claim is an flock on one file per core, which the kernel drops when its holder dies.
"""

import os
import sys
import time
from collections.abc import Sequence, Set
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from serve_app.engine.hardware import resources
from serve_app.engine.hardware.flock import Flock, try_flock
from serve_app.engine.hardware.resources import Core

CLAIMS_FOLDER = Path("/tmp/drover-cores-1")
"""All users of the host must share it, so it ignores TMPDIR. The 1 is its format version."""
_CLAIM_TIMEOUT_S = 5


@dataclass(frozen=True)
class Host:
    cores: Sequence[Core]
    quota: float | None = None
    in_pod: bool = False
    can_pin: bool = True


@dataclass(frozen=True)
class CpuGrant:
    threads: int
    cores: tuple[int, ...] | None
    """The logical CPUs to pin the engine to, or None to leave it unpinned."""
    reason: str
    _locks: tuple[Flock, ...] = field(default=(), repr=False, compare=False)

    def release(self) -> None:
        for lock in self._locks:
            lock.close()


def claim_cpus(cpus: float, node_cpus: float, folder: Path, *, several: bool = False) -> CpuGrant:
    """Turn Ray's grant of `cpus`, on a node that has `node_cpus`, into threads and cores.

    `several` says that more replicas of this size may follow, and will need cores too.
    """
    host = Host(
        resources.topology(),
        resources.cpu_quota(),
        in_pod="KUBERNETES_SERVICE_HOST" in os.environ,
        can_pin=sys.platform == "linux",
    )
    grant = choose_cores(cpus, node_cpus, host, taken=set(), several=several)
    if not grant.cores:
        return grant
    free: dict[Core, Flock] = {}
    try:
        with closing(_wait_for_turn(folder)):
            try:
                for core in host.cores:
                    if lock := _try_lock(folder / f"core-{core.id}"):
                        free[core] = lock
                taken = {core.id for core in host.cores if core not in free}
                grant = choose_cores(cpus, node_cpus, host, taken, several=several)
                chosen = [core for core in free if core.cpus[0] in (grant.cores or ())]
                return replace(grant, _locks=tuple(map(free.pop, chosen)))
            finally:
                for lock in free.values():
                    lock.close()
    except OSError as error:
        return CpuGrant(grant.threads, None, f"not pinned: cannot claim cores: {error}")


def choose_cores(
    cpus: float, node_cpus: float, host: Host, taken: Set[int], *, several: bool = False
) -> CpuGrant:
    """The threads and cores for a grant, while the cores with the ids in `taken` are claimed."""
    logical = sum(len(core.cpus) for core in host.cores)
    threads = max(1, int(min(cpus, logical, host.quota or logical)))
    if why := _why_not_pin(cpus, node_cpus, host, logical):
        return CpuGrant(threads, None, f"not pinned: {why}")
    # Ray counts hardware threads unless told otherwise. Then a core is worth all of its threads.
    by_thread = node_cpus > len(host.cores)
    free = [core for core in host.cores if core.id not in taken]
    all_fast = [core for core in host.cores if core.performance] or host.cores
    fast = [core for core in all_fast if core.id not in taken]
    if threads == len(fast) == len(all_fast) and not several:
        by_thread = False  # It is sized for the whole machine: one thread on each core.
    free.sort(key=lambda core: not core.performance)
    if not (chosen := _pack(fast, threads, by_thread) or _pack(free, threads, by_thread)):
        return CpuGrant(threads, None, "not pinned: too few cores are free")
    count = f"{len(chosen)} physical core{'s' if len(chosen) > 1 else ''}"
    nodes = ", ".join(map(str, sorted({core.numa_node for core in chosen})))
    ids = tuple(sorted(cpu for core in chosen for cpu in core.cpus))
    return CpuGrant(threads, ids, f"pinned to {count} on NUMA node {nodes}")


def _why_not_pin(cpus: float, node_cpus: float, host: Host, logical: int) -> str | None:
    if not host.can_pin:
        return "this system has no CPU affinity"
    if host.quota is not None:
        return f"the node shares its cores under a quota of {host.quota:g} CPUs"
    if (most := max(node_cpus, cpus)) > logical:
        return f"Ray counts {most:g} CPUs on a node that has {logical}"
    if host.in_pod and node_cpus < len(host.cores):
        # Pods cannot see each other's claims, and would all pick the same cores.
        return "the pod shares its cores with other pods"
    if cpus < 1 or cpus != int(cpus):
        return f"a grant of {cpus:g} CPUs is not a whole number of them"
    return None


def _pack(free: Sequence[Core], wanted: int, by_thread: bool) -> tuple[Core, ...]:
    def ray_cpus(cores: Sequence[Core]) -> int:
        return sum(len(core.cpus) for core in cores) if by_thread else len(cores)

    if ray_cpus(free) < wanted:
        return ()
    numbers = sorted({core.numa_node for core in free})
    nodes = [[core for core in free if core.numa_node == number] for number in numbers]
    if fitting := [node for node in nodes if ray_cpus(node) >= wanted]:
        order = min(fitting, key=ray_cpus)  # The tightest fit leaves room for a larger replica.
    else:
        order = [core for node in sorted(nodes, key=ray_cpus, reverse=True) for core in node]
    count = next(n for n in range(1, len(order) + 1) if ray_cpus(order[:n]) >= wanted)
    return tuple(order[:count])


def _wait_for_turn(folder: Path) -> Flock:
    """Let one process claim at a time, since it briefly locks every free core to find them."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    deadline = time.monotonic() + _CLAIM_TIMEOUT_S
    while not (lock := _try_lock(folder / "turn")):
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process has stalled while holding {folder / 'turn'}")
        time.sleep(0.002)
    return lock


def _try_lock(path: Path) -> Flock | None:
    # flock needs only read access, which lets different users share the files. Opening
    # another user's file with O_CREAT is refused in a sticky folder, unless it is exclusive.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o444)
        os.fchmod(descriptor, 0o444)
    except FileExistsError:
        descriptor = os.open(path, flags)
    return try_flock(descriptor)
