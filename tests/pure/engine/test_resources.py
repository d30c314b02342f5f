import os
import subprocess
import sys

import psutil
import pytest

from serve_app.engine.hardware import resources
from serve_app.engine.hardware.resources import Core

MIB = 1 << 20
V2 = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_ROOT", tmp_path)

    def write(files):
        for name, text in files.items():
            path = tmp_path / name.replace("CG", "sys/fs/cgroup")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    return write


def test_the_tightest_of_nested_version_2_limits_holds(system):
    system(
        {
            "proc/self/cgroup": "0::/pods/one/app",
            "proc/self/mountinfo": V2,
            "CG/pods/cpu.max": "400000 100000",
            "CG/pods/one/cpu.max": "75000 50000",
            "CG/pods/one/app/cpu.max": "max 100000",
            "CG/pods/memory.max": 100 * MIB,
            "CG/pods/memory.current": 95 * MIB,
            "CG/pods/memory.stat": f"anon 1\nactive_file {MIB}\ninactive_file {2 * MIB}",
            "CG/pods/one/memory.max": 50 * MIB,
            "CG/pods/one/memory.current": 10 * MIB,
            "CG/pods/one/app/memory.max": "max",
        }
    )
    assert resources.cpu_quota() == 1.5
    assert resources.total_memory() == 50 * MIB
    assert resources.available_memory() == 8 * MIB


def test_version_1_in_a_container_that_sees_only_its_own_group(system):
    mount = "31 25 0:27 /docker/a\\040b /sys/fs/cgroup/{0} ro - cgroup cgroup rw,{0}\n"
    system(
        {
            "proc/self/cgroup": "5:cpuset:/x\n4:cpu,cpuacct:/docker/a b/job\n3:memory:/docker/a b",
            "proc/self/mountinfo": "".join(map(mount.format, ["cpuset", "cpu,cpuacct", "memory"])),
            "CG/cpu,cpuacct/cpu.cfs_quota_us": -1,
            "CG/cpu,cpuacct/cpu.cfs_period_us": 100000,
            "CG/cpu,cpuacct/job/cpu.cfs_quota_us": 200000,
            "CG/cpu,cpuacct/job/cpu.cfs_period_us": 100000,
            "CG/memory/memory.limit_in_bytes": 64 * MIB,
            "CG/memory/memory.usage_in_bytes": 60 * MIB,
            "CG/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * MIB}",
        }
    )
    assert resources.cpu_quota() == 2
    assert resources.available_memory() == 24 * MIB


def test_version_1_without_a_memory_limit(system):
    system(
        {
            "proc/self/cgroup": "3:memory:/",
            "proc/self/mountinfo": "31 25 0:27 / /sys/fs/cgroup/memory ro - cgroup x rw,memory",
            "CG/memory/memory.limit_in_bytes": 9223372036854771712,
        }
    )
    assert resources.total_memory() == psutil.virtual_memory().total


def test_a_system_without_proc_or_sys_has_no_limits(system, monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: (0, 1))
    assert resources.cpu_quota() is None
    assert resources.total_memory() == psutil.virtual_memory().total
    assert resources.topology() == (Core(0, (0,)), Core(1, (1,)))


def test_a_core_keeps_its_id_when_the_mask_hides_its_first_thread(system, monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: (0, 4, 7))
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list".format
    system(
        {siblings(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
        | {"sys/devices/system/node/node0/cpulist": "0-1,4-5"}
        | {"sys/devices/system/node/node1/cpulist": "2-3,6-7"}
    )
    assert resources.topology() == (Core(0, (0, 4), 0), Core(3, (7,), 1))


@pytest.mark.parametrize("label", ["flags\t\t", "Features\t"])
def test_cpu_flags_on_x86_and_arm(system, monkeypatch, label):
    monkeypatch.setattr(sys, "platform", "linux")
    system({"proc/cpuinfo": f"processor : 0\nvmx flags : no\n{label}: one two\n"})
    assert resources.cpu_flags() == {"one", "two"}


def test_macos_needs_no_linux_call(monkeypatch):
    sysctl = "hw.optional.neon: 1\nhw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_I8MM: 0\n"
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: sysctl)
    assert len(resources.usable_cores()) == os.cpu_count()
    assert resources.cpu_flags() == {"asimd", "asimddp"}


@pytest.mark.parametrize(("quota", "expected"), [(None, 4), (1.5, 1.5), (9, 4)])
def test_usable_cpus_is_the_lesser_of_mask_and_quota(monkeypatch, quota, expected):
    monkeypatch.setattr(resources, "usable_cores", lambda: (0, 2, 4, 6))
    monkeypatch.setattr(resources, "cpu_quota", lambda: quota)
    assert resources.usable_cpus() == expected


@pytest.mark.parametrize(
    ("capacities", "intel", "fast"),
    [
        ([1024] * 4, "0-1", [1, 1, 0, 0]),
        ([280, 280, 750, 1024], "", [0, 0, 1, 1]),
        ([997, 1017, 1024, 1024], "", [1, 1, 1, 1]),
    ],
)
def test_efficiency_cores_are_told_apart(system, monkeypatch, capacities, intel, fast):
    monkeypatch.setattr(resources, "usable_cores", lambda: (0, 1, 2, 3))
    name = "sys/devices/system/cpu/cpu{}/cpu_capacity".format
    files = {name(cpu): str(capacity) for cpu, capacity in enumerate(capacities)}
    system(files | {"sys/devices/cpu_core/cpus": intel})
    assert [core.performance for core in resources.topology()] == fast


@pytest.mark.parametrize(
    ("fast", "quota", "count"), [(3, None, 3), (0, None, 4), (3, 2.5, 2), (3, 0.5, 1)]
)
def test_performance_cores_keep_within_the_mask_and_quota(monkeypatch, fast, quota, count):
    cores = [Core(n, (n, n + 4), performance=n < fast) for n in range(4)]
    monkeypatch.setattr(resources, "topology", lambda: cores)
    monkeypatch.setattr(resources, "cpu_quota", lambda: quota)
    assert resources.performance_cores() == count


def test_macos_names_its_performance_cores(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(
        subprocess, "check_output", lambda *_, **__: "hw.perflevel0.physicalcpu: 6\n"
    )
    assert resources.performance_cores() == 6
