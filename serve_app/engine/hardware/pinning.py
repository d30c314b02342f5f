"""Give each replica on a host physical cores of its own.

A claim is an flock on one file per core, which the kernel drops when its holder dies.
"""

import fcntl
import os
import sys
import time
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from serve_app.engine.hardware import resources
from serve_app.engine.hardware.resources import Core

_TURN_TIMEOUT_S = 5


@dataclass(frozen=True)
class Host:
    cores: Sequence[Core]
    quota: float | None = None
    in_pod: bool = False
    can_pin: bool = True


@dataclass(frozen=True)
class Placement:
    threads: int
    cores: tuple[Core, ...]
    """Empty for no pinning."""
    reason: str


class _Lock:
    """An flock that this process alone holds."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        _held.add(self)

    def close(self) -> None:
        with suppress(KeyError):
            _held.remove(self)
            os.close(self._descriptor)


_held: set[_Lock] = set()


def _forget_locks() -> None:
    # exec closes them anyway, but a plain fork would keep a dead parent's cores claimed.
    for lock in list(_held):
        lock.close()


os.register_at_fork(after_in_child=_forget_locks)


@dataclass(frozen=True)
class CpuGrant:
    threads: int
    cores: tuple[int, ...] | None
    """The logical CPUs to pin the engine to, or None to leave it unpinned."""
    reason: str
    _locks: tuple[_Lock, ...] = field(default=(), repr=False, compare=False)

    def release(self) -> None:
        for lock in self._locks:
            lock.close()


def default_claims_folder() -> Path:
    """One place for every user of the host, hence not TMPDIR. The name has the format version."""
    return Path("/tmp/drover-cores-1")


def claim_cpus(cpus: float, node_cpus: float, folder: Path) -> CpuGrant:
    """Turn Ray's grant of `cpus`, on a node that has `node_cpus`, into threads and cores."""
    host = Host(
        resources.topology(),
        resources.cpu_quota(),
        in_pod="KUBERNETES_SERVICE_HOST" in os.environ,
        can_pin=sys.platform == "linux",
    )
    placement = place(cpus, node_cpus, host, taken=set())
    if not placement.cores:
        return CpuGrant(placement.threads, None, placement.reason)
    free: dict[int, _Lock] = {}
    try:
        with _turn(folder):
            try:
                for core in host.cores:
                    if lock := _try_lock(folder / f"core-{core.id}"):
                        free[core.id] = lock
                placement = place(cpus, node_cpus, host, {c.id for c in host.cores} - set(free))
                locks = tuple(free.pop(core.id) for core in placement.cores)
            finally:
                for lock in free.values():
                    lock.close()
    except OSError as error:
        return CpuGrant(placement.threads, None, f"not pinned: cannot claim cores: {error}")
    ids = tuple(sorted(cpu for core in placement.cores for cpu in core.cpus))
    return CpuGrant(placement.threads, ids or None, placement.reason, locks)


def place(cpus: float, node_cpus: float, host: Host, taken: Set[int]) -> Placement:
    """The threads and cores for a grant, while the cores with the ids in `taken` are claimed."""
    logical = sum(len(core.cpus) for core in host.cores)
    threads = max(1, int(min(cpus, logical, host.quota or logical)))
    if why := _why_not_pin(cpus, node_cpus, host, logical):
        return Placement(threads, (), f"not pinned: {why}")
    # Ray counts hardware threads unless told otherwise, and then a core pays for all of its own.
    by_thread = node_cpus > len(host.cores)
    free = [core for core in host.cores if core.id not in taken]
    if not (chosen := _choose(free, threads, by_thread)):
        return Placement(threads, (), "not pinned: too few cores are free")
    count = f"{len(chosen)} physical core{'s' if len(chosen) > 1 else ''}"
    nodes = ", ".join(map(str, sorted({core.numa_node for core in chosen})))
    return Placement(threads, chosen, f"pinned to {count} on NUMA node {nodes}")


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


def _choose(free: Sequence[Core], wanted: int, by_thread: bool) -> tuple[Core, ...]:
    def worth(cores: Sequence[Core]) -> int:
        return sum(len(core.cpus) for core in cores) if by_thread else len(cores)

    if worth(free) < wanted:
        return ()
    numbers = sorted({core.numa_node for core in free})
    nodes = [[core for core in free if core.numa_node == number] for number in numbers]
    if fitting := [node for node in nodes if worth(node) >= wanted]:
        order = min(fitting, key=worth)  # The tightest fit leaves room for a larger replica.
    else:
        order = [core for node in sorted(nodes, key=worth, reverse=True) for core in node]
    count = next(n for n in range(1, len(order) + 1) if worth(order[:n]) >= wanted)
    return tuple(order[:count])


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """One claimant looks at a time, so that none takes another's look for a claim."""
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    deadline = time.monotonic() + _TURN_TIMEOUT_S
    while not (lock := _try_lock(folder / "turn")):
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process has stalled while holding {folder / 'turn'}")
        time.sleep(0.002)
    try:
        yield
    finally:
        lock.close()


def _try_lock(path: Path) -> _Lock | None:
    # flock needs only read access, which lets different users share the files. Opening
    # another user's file with O_CREAT is refused in a sticky folder, unless it is exclusive.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o444)
        os.fchmod(descriptor, 0o444)
    except FileExistsError:
        descriptor = os.open(path, flags)
    lock = _Lock(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        lock.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return lock
