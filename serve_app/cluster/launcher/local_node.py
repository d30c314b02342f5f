"""Starts a private Ray cluster on this machine.

Ray reads its settings when it is imported, so this module, which chooses them, imports no Ray.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Self

from serve_app.cluster.ray_compat.disk import why_full
from serve_app.cluster.ray_compat.processes import end_session
from serve_app.cluster.ray_compat.start_worker import FOLDER_VARIABLE, NO_GRPC_PROXY, ONLY_DROVER
from serve_app.config.temp_folder import temporary_folder, usual_temp_folder, writing_temp
from serve_app.errors import DroverError

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray reports once that reporting is off. With no scheme, this fails before any connection.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    # Despite its name, this keeps a node on 127.0.0.1 on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Replicas bind a gRPC port on all interfaces, whatever the node's address.
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    **NO_GRPC_PROXY,
}
_DEFAULTS = {
    # Ray's workers, and so the engines, would otherwise give way to every other process here.
    "RAY_worker_niceness": "0",
    # Otherwise three replicas killed while they load would disable their model for good.
    "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT": "1000",
    # Each of Ray's logs would otherwise grow to 3 GB, and a worker's output without end.
    "RAY_ROTATION_MAX_BYTES": str(5 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    # Each wake-up of Ray's housekeeping stalls every thread of an engine that shares its core.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "RAY_SERVE_EVENT_LOOP_MONITORING_INTERVAL_S": "30",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.2",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_event_stats": "0",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_kill_idle_workers_interval_ms": "1000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_task_events_report_interval_ms": "10000",
    "RAY_core_worker_internal_heartbeat_ms": "5000",
    "RAY_raylet_death_check_interval_milliseconds": "2000",
    "RAY_report_worker_backlog_interval_ms": "5000",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "2",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "30",
    # Ray would keep an idle worker for each CPU, of a kind that no replica can use.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_num_workers_soft_limit": "0",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "serve_app.cluster.ray_compat.proxy.use_h11",
}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def fast_serve(folder: Path) -> dict[str, str]:
    """Serve's fastest way to the ingress: HAProxy straight to its replicas, where Ray ships it."""
    if sys.platform != "linux" or os.environ.get("RAY_SERVE_ENABLE_HA_PROXY", "1") != "1":
        return {}
    return {
        "RAY_SERVE_ENABLE_HA_PROXY": "1",
        # Its admin socket is writable by all, so it lives in a private folder.
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(folder / "admin.sock"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(folder / "exporter.sock"),
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(folder / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(folder),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(folder / "server-state"),
        # No line for each request, since nothing rotates that file. The # hides Serve's own level.
        "RAY_SERVE_HAPROXY_LOG_TARGET": "stderr local0 notice #",
        "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(free_port()),
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(free_port()),
        "RAY_SERVE_HAPROXY_NBTHREAD": "1",
        # Each change of ingress replicas reloads HAProxy, and streams must outlast the old one.
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "86400",
        "RAY_SERVE_PORT_QUARANTINE_S": "150",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",
    }


class LocalNode:
    """A head node, or with `gcs_address` a worker. The settings are those of Ray's RayParams."""

    address: str
    dashboard: str | None = None
    id: str
    logs: str

    def __init__(self, env: Mapping[str, str] | None = None, **settings: Any) -> None:
        self._stopped, self._stopping = False, threading.Lock()
        self._cleanup = contextlib.ExitStack()
        folder = self._private_folder()
        self._log, self._only_drover = folder / "node.log", folder / ONLY_DROVER
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("RAY_ADDRESS", FOLDER_VARIABLE)
        }
        defaults = _DEFAULTS | fast_serve(folder) | {FOLDER_VARIABLE: str(folder)}
        module = "serve_app.cluster.ray_compat.node"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, json.dumps(settings)],
                env=defaults | inherited | QUIET | dict(env or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                # Ctrl-C goes to the launcher alone, which drains requests before stopping this.
                start_new_session=True,
            )

    def _private_folder(self) -> Path:
        usual = usual_temp_folder()
        for each in (usual, Path(os.environ.get("RAY_TMPDIR", usual))):
            if reason := why_full(each):
                raise DroverError(reason)
        made = temporary_folder("drover-", "Ray's files", DroverError)
        folder = self._cleanup.enter_context(made)
        # It holds sockets, whose paths must be short.
        if not (short := Path("/tmp", folder.name)).exists():
            with writing_temp("a link to Ray's files", DroverError, short.parent):
                short.symlink_to(folder)
            self._cleanup.callback(short.unlink, missing_ok=True)
        return short

    def wait(self) -> Self:
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line:
            last = self._log.read_text(errors="replace").strip().splitlines()[-3:]
            raise DroverError("Ray did not start: " + "\n".join(last))
        vars(self).update(json.loads(line))
        return self

    @contextlib.contextmanager
    def only_drover(self) -> Iterator[None]:
        """While no code of a user's starts here, Serve's own workers can start sooner."""
        self._only_drover.touch()
        try:
            yield
        finally:
            self._only_drover.unlink(missing_ok=True)

    def when_lost(self, tell: Callable[[str], None]) -> None:
        """If the node ends by itself, `tell` gets the cause in a thread, once nothing is left."""

        def watch(output: IO[bytes]) -> None:
            with output:
                cause = output.readline().decode().strip() or "its first process was killed"
            if not self._stopped:
                try:
                    self.stop()
                finally:
                    tell(cause)

        assert self.process.stdout is not None
        output = os.fdopen(os.dup(self.process.stdout.fileno()), "rb")
        threading.Thread(target=watch, args=(output,), daemon=True).start()

    def stop(self) -> None:
        with self._stopping:
            if self._stopped:
                return
            self._stopped = True
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):  # It is killed next.
                self.process.wait(10)
            # If the node was killed, it has ended nothing itself.
            end_session(self.process.pid)
            with self.process:
                self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
