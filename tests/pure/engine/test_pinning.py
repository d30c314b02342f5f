import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine.hardware.pinning import Host, choose_cores
from serve_app.engine.hardware.resources import Core


def machine(nodes=1, cores=4, smt=1):
    """Numbered as Linux does on x86: every core's first thread, then every core's second."""
    total = nodes * cores
    return [Core(n, tuple(range(n, total * smt, total)), n // cores) for n in range(total)]


def test_claimed_cores_are_passed_over():
    grant = choose_cores(2, 4, Host(machine()), {0, 2})
    assert (grant.threads, grant.cores) == (2, (1, 3))


@pytest.mark.parametrize(
    ("cpus", "node_cpus", "host", "threads", "reason"),
    [
        (4, 4, Host(machine(), quota=2.5), 2, "quota of 2.5"),
        (1, 1, Host(machine(), quota=0.5), 1, "quota"),
        (2, 5, Host(machine()), 2, "Ray counts 5"),
        (16, 16, Host(machine(smt=2)), 8, "Ray counts 16"),
        (0.5, 4, Host(machine()), 1, "whole"),
        (0, 4, Host(machine()), 1, "whole"),
        (2.5, 4, Host(machine()), 2, "whole"),
        (2, 2, Host(machine(), in_pod=True), 2, "other pods"),
        (2, 4, Host(machine(), can_pin=False), 2, "affinity"),
    ],
)
def test_threads_are_limited_where_pinning_would_harm(cpus, node_cpus, host, threads, reason):
    grant = choose_cores(cpus, node_cpus, host, set())
    assert (grant.threads, grant.cores) == (threads, None)
    assert reason in grant.reason


def test_a_pod_with_its_own_cpuset_is_pinned():
    assert choose_cores(2, 4, Host(machine(), in_pod=True), set()).cores == (0, 1)


def test_too_few_free_cores_pins_none_of_them():
    grant = choose_cores(2, 4, Host(machine()), {0, 1, 2})
    assert (grant.threads, grant.cores) == (2, None)


@pytest.mark.parametrize(
    ("cpus", "node_cpus", "cores"),
    [(4, 8, 2), (3, 8, 2), (1, 8, 1), (8, 8, 4), (4, 7, 2), (4, 4, 4)],
)
def test_a_ray_cpu_is_a_hardware_thread_unless_ray_counts_cores(cpus, node_cpus, cores):
    grant = choose_cores(cpus, node_cpus, Host(machine(smt=2)), set(), several=True)
    assert (grant.threads, len(grant.cores)) == (cpus, 2 * cores)


def test_cores_without_smt_count_once_on_a_hybrid_cpu():
    host = Host([Core(0, (0, 1)), Core(2, (2, 3)), Core(4, (4,)), Core(5, (5,))])
    assert choose_cores(4, 6, host, {0}).cores == (2, 3, 4, 5)


def test_the_tightest_numa_node_that_fits_is_used():
    host = Host(machine(nodes=2))
    assert choose_cores(2, 8, host, {4}).cores == (5, 6)
    assert choose_cores(3, 8, host, {0, 1}).cores == (4, 5, 6)


def test_a_large_grant_spans_as_few_numa_nodes_as_it_can():
    grant = choose_cores(7, 12, Host(machine(nodes=3)), {0, 1, 4})
    assert {cpu // 4 for cpu in grant.cores} == {1, 2}


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(1, 3), st.integers(1, 6), st.integers(1, 2), st.lists(st.integers(1, 6)))
def test_whatever_ray_fits_on_a_node_gets_disjoint_cores(nodes, cores, smt, sizes):
    host, taken, left = Host(machine(nodes, cores, smt)), set(), nodes * cores
    for size in sizes:
        if size <= left:
            grant = choose_cores(size * smt, nodes * cores * smt, host, taken, several=True)
            assert len(grant.cores) == size * smt
            assert taken.isdisjoint(grant.cores)
            taken |= set(grant.cores)
            left -= size


def test_a_replica_sized_for_the_machine_gets_a_thread_on_each_core():
    host = Host(machine(cores=8, smt=2))
    grant = choose_cores(8, 16, host, set())
    assert (grant.threads, grant.cores) == (8, tuple(range(16)))
    assert len(choose_cores(4, 16, host, set()).cores) == 4
    assert len(choose_cores(8, 16, host, {0}).cores) == 8


def test_performance_cores_are_given_first():
    slow = [Core(n, (n,), performance=False) for n in range(2)]
    host = Host([*slow, *(Core(n, (n, n + 1)) for n in (2, 4, 6))])
    assert choose_cores(3, 8, host, set()).cores == (2, 3, 4, 5, 6, 7)
    assert choose_cores(2, 8, host, set()).cores == (2, 3)
    assert choose_cores(3, 8, host, {2, 4}).cores == (0, 6, 7)
    assert choose_cores(2, 8, host, {2, 4, 6}).cores == (0, 1)
