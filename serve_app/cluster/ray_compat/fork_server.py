"""Starts a private node's workers as copies of a process that has done their slow imports.

Serve takes seven workers to answer a first request, and each would spend over a second on the
same imports. The raylet runs `start_worker.py`, which hands its command over to a server here.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from typing import Any, NoReturn

import psutil

from serve_app.cluster.ray_compat import imports, speedups, start_worker
from serve_app.cluster.ray_compat.workers import module_times

_FOR_ALL = (
    "aiohttp",
    "fastapi",
    "grpc",
    "grpc_reflection.v1alpha.reflection",
    "jsonschema",
    "opentelemetry.sdk.trace",
    "requests",
    "uvicorn",
    "uvloop",
    "serve_app.api.app",
    "serve_app.cluster.planning.engine_plan",
    "serve_app.engine.supervisor",
)
# Serve reads its settings as it is imported, so only some workers can share these.
_WITH_SERVE = (
    "ray.serve._private.controller",
    "serve_app.app",
    "serve_app.cluster.deployments.ingress",
    "serve_app.cluster.deployments.replica",
)


def start() -> dict[str, str]:
    """Returns the node's settings for using it. Call it before this process has other threads."""
    folder = os.environ.get(start_worker.FOLDER_VARIABLE)
    if not folder or sys.platform != "linux" or not speedups.enabled():
        return {}
    plain, with_serve = (
        socket.create_server(f"{folder}/{name}", family=socket.AF_UNIX)
        for name in (start_worker.PLAIN, start_worker.WITH_SERVE)
    )
    parent_ended, held = os.pipe()
    if os.fork() == 0:
        os.close(held)
        _become_worker(_serve(_divide(plain, with_serve), parent_ended))
    plain.close()
    with_serve.close()
    os.close(parent_ended)
    return {"setup_worker_path": start_worker.__file__}


def _divide(plain: socket.socket, with_serve: socket.socket) -> socket.socket:
    """Returns in both servers, each with its imports done and with its own socket."""
    # The node's pipes to the launcher must close when the node does.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _preload(_FOR_ALL)
    # A worker begins with more imports, in which frequent collections would find nothing.
    gc.set_threshold(20_000)
    if os.fork():
        with_serve.close()
        return plain
    plain.close()
    os.environ.update(start_worker.one_loop())
    _preload(_WITH_SERVE)
    from serve_app.cluster.ray_compat import proxy  # The node's own process needs no uvicorn.

    proxy.tick_less_often()
    return with_serve


def _preload(names: tuple[str, ...]) -> None:
    with imports.lean():
        for name in names:
            try:
                importlib.import_module(name)
            except ImportError as error:
                print(f"Workers start without {name}: {error}", flush=True)


def _serve(listener: socket.socket, parent_ended: int) -> dict[str, Any]:
    """Returns only in a copy, with the request that it was made for."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    sources = module_times("")
    while parent_ended not in select.select([listener.fileno(), parent_ended], [], [])[0]:
        # A copy would lack any other thread, and after an upgrade it would mix two versions.
        # Workers start in Ray's own way once this server has gone.
        if psutil.Process().num_threads() > 1 or module_times("") != sources:
            print("Workers are no longer forked, and so start more slowly.", flush=True)
            break
        with listener.accept()[0] as caller:
            if os.fork() == 0:
                listener.close()
                os.close(parent_ended)
                with caller.makefile("rb") as lines:
                    request: dict[str, Any] = json.loads(lines.readline())
                caller.sendall(b"started")
                return request
    os._exit(0)


def _become_worker(request: dict[str, Any]) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # When a worker dies, the raylet ends its process group, and with that a replica's engine.
    os.setpgid(0, 0)
    with contextlib.suppress(OSError):  # Some containers forbid it.
        start_worker.OOM_SCORE.write_text(request["oom_score"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()
