"""Ray's dashboard, started by the first connection to its port.

It is a dozen processes, which only `serve deploy`, Ray jobs and a browser need.
"""

import asyncio
import contextlib
import os
import site
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ray._private import ray_constants
from ray._private.metrics_agent import PrometheusServiceDiscoveryWriter
from ray._private.node import Node

_HOST = "127.0.0.1"
_ADDRESS_KEY = ray_constants.DASHBOARD_ADDRESS.encode()
_NAMESPACE = ray_constants.KV_NAMESPACE_DASHBOARD


def stand_in(node: Node) -> str:
    """Listens where the dashboard would, and returns that address."""
    listener = _listen(ray_constants.DEFAULT_DASHBOARD_PORT)
    address = f"{_HOST}:{listener.getsockname()[1]}"
    _announce(node, address)
    # The dashboard would write this list of exporters, which the shipped Prometheus config reads.
    folders = node.get_temp_dir_path(), node.get_session_dir_path()
    PrometheusServiceDiscoveryWriter(node.gcs_address, *folders).write()
    forwarding = forward_on_demand(listener, lambda: _start(node, address))
    threading.Thread(target=asyncio.run, args=(forwarding,), daemon=True).start()
    return address


async def forward_on_demand(listener: socket.socket, start: Callable[[], int]) -> None:
    """`start` blocks, and returns the port to forward to. If that fails, it is called again."""
    starting, port = asyncio.Lock(), 0

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal port
        with contextlib.closing(writer):
            async with starting:
                try:
                    answer, request = await asyncio.open_connection(_HOST, port)
                except OSError:  # It has not started yet, or has died.
                    port = await asyncio.to_thread(start)
                    answer, request = await asyncio.open_connection(_HOST, port)
            with contextlib.closing(request):
                await asyncio.gather(_copy(reader, request), _copy(answer, writer))

    await (await asyncio.start_server(forward, sock=listener)).serve_forever()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:  # One end has left, and closing tells the other.
        writer.close()


def _listen(first_port: int) -> socket.socket:
    for port in range(first_port, first_port + 50):
        with contextlib.suppress(OSError):  # It is in use.
            return socket.create_server((_HOST, port))
    return socket.create_server((_HOST, 0))


def _announce(node: Node, address: str) -> None:
    for key in (_ADDRESS_KEY, b"webui:url"):
        node.get_gcs_client().internal_kv_put(key, address.encode(), True, _NAMESPACE)


def _start(node: Node, address: str) -> int:
    node.all_processes.pop(ray_constants.PROCESS_TYPE_DASHBOARD, None)
    # Ray knows that the dashboard is ready when this key appears.
    node.get_gcs_client().internal_kv_del(_ADDRESS_KEY, False, _NAMESPACE)
    try:
        with _home_that_names_no_cloud(Path(node.get_session_dir_path())):
            Node.start_api_server(node, include_dashboard=True, raise_on_failure=True)
        return int(node.webui_url.rpartition(":")[2])
    finally:
        _announce(node, address)


@contextlib.contextmanager
def _home_that_names_no_cloud(session: Path) -> Iterator[None]:
    """Ray's dashboard asks the cloud metadata addresses who it is, unless its home has this file.

    Only the dashboard gets that home. Replicas need the real one for their caches and credentials.
    """
    home = Path(tempfile.mkdtemp(prefix="home-", dir=session))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").mkdir()
    (home / ".ray" / "auth_token").symlink_to(Path.home() / ".ray" / "auth_token")
    before = dict(os.environ)
    os.environ.update(HOME=str(home), PYTHONUSERBASE=site.getuserbase())
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
