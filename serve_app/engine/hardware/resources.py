"""What this process may use of the machine: cores, quota, memory and vector units.

Without /proc and /sys, as on macOS, nothing is limited.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
_MACOS_FLAGS = {
    "avx1_0": "avx",
    "avx2_0": "avx2",
    "avx512bw": "avx512bw",
    "neon": "asimd",
    "arm.FEAT_DotProd": "asimddp",
    "arm.FEAT_I8MM": "i8mm",
}


@dataclass(frozen=True)
class Core:
    """A physical core."""

    id: int
    """Its lowest logical CPU, even if this process can't use it, so all processes agree on it."""
    cpus: tuple[int, ...]
    """Its logical CPUs that this process may use."""
    numa_node: int = 0
    performance: bool = True
    """False for the efficiency cores of a CPU that has both kinds."""


def usable_cores() -> tuple[int, ...]:
    """The logical CPUs in this process's affinity mask."""
    if sys.platform == "linux":
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def usable_cpus() -> float:
    """The affinity mask's size, or the quota where that is less."""
    count = float(len(usable_cores()))
    return min(count, cpu_quota() or count)


def performance_cores() -> int:
    """How many threads an engine runs best with when it has this machine to itself."""
    if sys.platform == "darwin":
        text = sysctl("hw.perflevel0.physicalcpu") or sysctl("hw.physicalcpu")
        return int(text) if text.isdigit() else len(usable_cores())
    cores = topology()
    count = sum(core.performance for core in cores) or len(cores)
    return max(1, int(min(count, cpu_quota() or count)))


def cpu_quota() -> float | None:
    """The tightest CPU quota of this process's cgroup and those above it."""
    quotas = []
    for group in _cgroups("cpu"):
        v1 = (read_text(group / "cpu.cfs_quota_us"), read_text(group / "cpu.cfs_period_us"))
        quota, _, period = (read_text(group / "cpu.max") or " ".join(v1)).partition(" ")
        if quota.isdigit() and period.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def total_memory() -> int:
    """The machine's RAM, or a cgroup's limit where that is less."""
    import psutil

    return min([psutil.virtual_memory().total, *(limit for _, limit in _memory_limits())])


def available_memory() -> int:
    """Bytes that can be taken without swapping or reaching a cgroup's limit."""
    import psutil

    unused = [limit - _memory_used(group) for group, limit in _memory_limits()]
    return max(0, min([psutil.virtual_memory().available, *unused]))


def topology() -> tuple[Core, ...]:
    """The physical cores behind the usable CPUs. Unknown CPUs stand alone."""
    system = _ROOT / "sys/devices/system"
    nodes = {
        cpu: int(node.name.removeprefix("node"))
        for node in system.glob("node/node[0-9]*")
        for cpu in parse_cpu_list(read_text(node / "cpulist"))
    }
    cores: dict[int, list[int]] = {}
    for cpu in usable_cores():
        siblings = parse_cpu_list(read_text(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        cores.setdefault(min(siblings, default=cpu), []).append(cpu)
    slow = _efficiency_cpus()
    return tuple(
        Core(key, tuple(own), nodes.get(own[0], 0), own[0] not in slow)
        for key, own in sorted(cores.items())
    )


def _efficiency_cpus() -> set[int]:
    capacities = {
        int(file.parent.name.removeprefix("cpu")): int(text)
        for file in _ROOT.glob("sys/devices/system/cpu/cpu[0-9]*/cpu_capacity")
        if (text := read_text(file)).isdigit()
    }
    if fast := parse_cpu_list(read_text(_ROOT / "sys/devices/cpu_core/cpus")):
        every = _ROOT.glob("sys/devices/system/cpu/cpu[0-9]*")
        return {int(cpu.name.removeprefix("cpu")) for cpu in every} - set(fast)
    # Cores of one kind differ a little in capacity, and some Arm chips have three kinds.
    least, most = min(capacities.values(), default=0), max(capacities.values(), default=0)
    return {cpu for cpu, own in capacities.items() if own < min((least + most) / 2, 0.8 * most)}


def parse_cpu_list(text: str) -> list[int]:
    """The kernel's notation, such as "0-3,8"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)]


def cpu_flags() -> frozenset[str]:
    """The CPU's features, by the Linux kernel's names."""
    if sys.platform == "darwin":
        return _macos_flags()
    match = re.search(r"(?m)^(?:flags|Features)\s*:(.*)$", read_text(_ROOT / "proc/cpuinfo"))
    return frozenset(match[1].split() if match else ())


def _macos_flags() -> frozenset[str]:
    present = re.findall(r"(?m)^hw\.optional\.(\S+): 1$", sysctl("hw.optional"))
    return frozenset(_MACOS_FLAGS[name] for name in present if name in _MACOS_FLAGS)


def sysctl(name: str) -> str:
    """A macOS setting's value, or the lines of a group of them. Empty if there is none."""
    argv = ["/usr/sbin/sysctl", name]
    try:
        output = subprocess.check_output(argv, text=True, stderr=subprocess.DEVNULL, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return ""
    return output.removeprefix(f"{name}:").strip()


def _memory_limits() -> Iterator[tuple[Path, int]]:
    for group in _cgroups("memory"):
        limit = read_text(group / "memory.max") or read_text(group / "memory.limit_in_bytes")
        if limit.isdigit() and int(limit) < 1 << 62:  # In cgroup v1, a huge number means no limit.
            yield group, int(limit)


def _memory_used(group: Path) -> int:
    """A cgroup's use, less the file cache that the kernel would give up."""
    used = read_text(group / "memory.current") or read_text(group / "memory.usage_in_bytes") or "0"
    stat = dict(re.findall(r"(?m)^(\w+) (\d+)$", read_text(group / "memory.stat")))
    names = ("active_file", "inactive_file")
    cache = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in names)
    return max(0, int(used) - cache)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its visible ancestors, in cgroup v1 and v2."""
    own = {}
    for names, path in re.findall(
        r"(?m)^\d+:([^:\n]*):(.*)$", read_text(_ROOT / "proc/self/cgroup")
    ):
        if not names or controller in names.split(","):
            own["cgroup" if names else "cgroup2"] = PurePosixPath(path)
    mount = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for top, point, kind, options in re.findall(mount, read_text(_ROOT / "proc/self/mountinfo")):
        if kind not in own or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # A container may have only its own part of the tree mounted.
        path, top = own[kind], _unescape(top)
        visible = path.is_relative_to(top) and ".." not in path.parts
        below = path.relative_to(top) if visible else PurePosixPath()
        yield from (_ROOT / _unescape(point).lstrip("/") / step for step in (below, *below.parents))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def read_text(path: Path) -> str:
    """The file's text, or nothing if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
