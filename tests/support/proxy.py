"""A stand-in for a forward proxy, which every proxy variable names. It reaches only loopback."""

import os
import select
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

_RELAYED = ("outside.invalid", "127.0.0.1", "localhost")


class _Relay(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        method, target, version = self.rfile.readline().decode().split()
        self.server.seen.append(target)
        url = urlsplit(target)
        if method == "CONNECT" or url.hostname not in _RELAYED:
            while line := self.rfile.readline().strip():
                self.server.refused_headers.append(line.decode())
            self.wfile.write(b"HTTP/1.1 502 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
            return
        path = target.partition(url.netloc)[2]
        # One request on each connection, since only the first line is rewritten.
        head = f"{method} {path} {version}\r\nConnection: close\r\n".encode()
        with socket.create_connection(("127.0.0.1", url.port)) as origin, suppress(OSError):
            origin.sendall(head)
            other = {origin: self.connection, self.connection: origin}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.seen = []
        """The target of each request."""
        self.refused_headers = []

    @staticmethod
    def outside(url):
        """A name for a server on loopback that only this proxy can resolve."""
        return url.replace("127.0.0.1", "outside.invalid")


@pytest.fixture
def proxy(monkeypatch):
    with Proxy() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            for spelling in (name, name.upper()):
                monkeypatch.setenv(spelling, f"http://127.0.0.1:{server.server_address[1]}")
        yield server
        server.shutdown()
