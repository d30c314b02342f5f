"""Machines with addresses of their own: network namespaces on a bridge that leads nowhere else."""

import ctypes
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.support.netwatch import UNSHARE

CLONE_NEWNET = 0x40000000
PYTEST = [sys.executable, "-m", "pytest", "-qs", "--tb=short", "-p", "no:cacheprovider"]


def run_apart(scenario):
    """Runs a file of tests in namespaces where it may make a `Network`, and mount disks."""
    done = subprocess.run([*UNSHARE, "--mount", *PYTEST, scenario], cwd=Path(__file__).parents[2])
    assert done.returncode == 0


def netlink():
    from pyroute2 import IPRoute

    return IPRoute()


def bring_up(name, address=None):
    with netlink() as links:
        (index,) = links.link_lookup(ifname=name)
        if address:
            links.addr("add", index=index, address=address, prefixlen=24)
        links.link("set", index=index, state="up")
    return index


class Network:
    """This process's own namespace is its first machine."""

    address = "10.77.0.1"

    def __init__(self):
        assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
        with netlink() as links:
            # A bridge would otherwise take the lowest address of its ports, as they come and go.
            links.link("add", ifname="bridge", kind="bridge", address="02:00:00:00:00:01")
        bring_up("lo")
        self.bridge, self._count = bring_up("bridge", self.address), 1

    def machine(self):
        self._count += 1
        return Machine(self, self._count)

    def run(self, work, *arguments, **options):
        return work(*arguments, **options)


class Machine:
    """A thread in a new namespace. The sockets and processes that it makes are there too."""

    def __init__(self, network, number):
        self.address, self._bridge = f"10.77.0.{number}", network.bridge
        self._thread = ThreadPoolExecutor(1)
        assert self.run(ctypes.CDLL(None).unshare, CLONE_NEWNET) == 0
        namespace = self.run(os.open, "/proc/thread-self/ns/net", os.O_RDONLY)
        with netlink() as links:
            inner = {"ifname": "cable", "net_ns_fd": namespace}
            links.link("add", ifname=f"port{number}", kind="veth", peer=inner)
        os.close(namespace)
        self._port = bring_up(f"port{number}")
        self._plug(self._bridge)
        self.run(bring_up, "lo")
        self.run(bring_up, "cable", self.address)

    def run(self, work, *arguments, **options):
        return self._thread.submit(work, *arguments, **options).result()

    @contextmanager
    def silent(self):
        """Its packets vanish, both ways, while its link seems to be up."""
        self._plug(0)
        try:
            yield
        finally:
            self._plug(self._bridge)

    def _plug(self, bridge):
        with netlink() as links:
            links.link("set", index=self._port, master=bridge)


def listening():
    """The TCP ports of the calling thread's machine that are not on loopback alone."""
    ports = set()
    for table in Path("/proc/thread-self/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            host, port = local.split(":")
            if state == "0A" and not host.endswith(("0100007F", "01000000")):
                ports.add(int(port, 16))
    return ports
