"""Runs a command where only loopback exists, and records where its packets were going.

Usage, inside a new network namespace: python -m tests.support.netwatch RECORD COMMAND...

Every address is routed to the loopback device. So an attempt to reach anything, from any process
in any language, appears there as a packet, and goes no further.
"""

import ctypes
import fcntl
import json
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

UNSHARE = ["unshare", "--net", "--map-root-user"]
SIOCSIFFLAGS, SIOCADDRT, IFF_UP, RTF_UP, ETH_P_ALL = 0x8914, 0x890B, 1, 1, 3
# A resolver or proxy on loopback would pass a request on, so these ports count as outside too.
OUTWARD_PORTS = {53, 80, 443}


def route_everything_to_loopback():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        anywhere, device = struct.pack("H14x", socket.AF_INET), ctypes.create_string_buffer(b"lo")
        fields = (
            0,
            anywhere,
            anywhere,
            anywhere,
            RTF_UP,
            0,
            0,
            0,
            0,
            ctypes.addressof(device),
            0,
            0,
            0,
        )
        fcntl.ioctl(control, SIOCADDRT, struct.pack("L16s16s16sHhLPhPLLH0L", *fields))
    assert "lo\t00000000" in Path("/proc/net/route").read_text()


def outward(packet):
    """The destination of an IP packet that opens a conversation with the outside."""
    if packet[0] >> 4 == 4:
        host, protocol, rest = (
            socket.inet_ntoa(packet[16:20]),
            packet[9],
            packet[(packet[0] & 15) * 4 :],
        )
    else:
        host, protocol, rest = (
            socket.inet_ntop(socket.AF_INET6, packet[24:40]),
            packet[6],
            packet[40:],
        )
    if protocol == socket.IPPROTO_UDP or (protocol == socket.IPPROTO_TCP and rest[13] == 2):
        port = int.from_bytes(rest[2:4])
        if host not in ("127.0.0.1", "::1") or port in OUTWARD_PORTS:
            return f"{host}:{port}"
    return None


def main():
    record, *command = sys.argv[1:]
    route_everything_to_loopback()
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ETH_P_ALL))
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**24)
    seen, end, drained = set(), "127.0.0.3:9", threading.Event()

    def watch():
        while (destination := outward(tap.recv(128))) != end:
            seen.add(destination)
        drained.set()

    threading.Thread(target=watch, daemon=True).start()
    status = subprocess.call(command)
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("127.0.0.3", 9))
    assert drained.wait(30), "the recorder stopped recording"
    Path(record).write_text(json.dumps(sorted(seen - {None})))
    sys.exit(status)


if __name__ == "__main__":
    main()
